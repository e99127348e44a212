"""Assertions that hold for the samples of every built-in generator."""

import numpy as np

from synthfaces.methods.samplers.rendering import Renderer, SampleRequest, draw_identity
from synthfaces.methods.samplers.settings import ClassMixSampler


def assert_sample_is_independent_of_batch(weights_path, class_count, locator):
    """Assert that a request gives the same image alone as in a batch, and that another request gives another image."""
    settings = ClassMixSampler(generator="g", realign=False, size=32)
    renderer = Renderer.from_weights(weights_path, settings, 0, locator)
    requests = [SampleRequest(draw_identity("a", class_count, settings, 0), index) for index in range(3)]
    batched, single = (
        [np.asarray(sample.crop.image, int) for sample in renderer.sample(batch)] for batch in (requests, requests[2:])
    )
    assert np.abs(batched[2] - single[0]).max() <= 1 < np.abs(batched[1] - single[0]).mean()
