"""The GPU code path of resampling, run on the CPU too: it matches Pillow, and copies nothing back to the device."""

from collections import Counter

import numpy as np
import pytest
import torch

from support import TINY_RECOGNIZER, create_clustered_embeddings
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.warp import TEMPLATE, warp_batch, warp_face
from synthfaces.core import resampling
from synthfaces.core.images import resize_image
from synthfaces.core.resampling import reduce_batch, resize_batch, to_pil_images
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation import neighbours
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.samplers.direct import PerClass
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer, SampleRequest
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from tape import Tape

CUDA = torch.device("cuda", 0)
# Small and partly outside, rotated, and so large that the image is downscaled first.
LANDMARKS = {0: TEMPLATE * 0.5 - 9, 1: TEMPLATE @ np.array([[0.9, 0.3], [-0.3, 0.9]]) + 30, 3: TEMPLATE * 1.4 + 5}
OPERATIONS = {
    "larger": (lambda pixels: resize_batch(pixels, 224), lambda image, _: resize_image(image, 224)),
    "smaller": (lambda pixels: resize_batch(pixels, 48), lambda image, _: resize_image(image, 48)),
    "reduced": (lambda pixels: reduce_batch(pixels, 4), lambda image, _: image.reduce(4)),
    "warped": (
        lambda pixels: warp_batch(pixels, LANDMARKS, 64, 1),
        lambda image, row: warp_face(image, LANDMARKS[row], 64) if row in LANDMARKS else np.zeros((64, 64, 3)),
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(resampling, "_uses_torch", lambda _: True)
    monkeypatch.setattr(resampling, "_validation_results", {})
    return torch.empty(0, device=request.param).device


def compute_errors(name, device):
    """Return the absolute difference from Pillow on random pixels, where any shift is visible."""
    pixels, (batch_function, pillow_function) = (
        torch.randint(256, [4, 170, 150, 3], dtype=torch.uint8),
        OPERATIONS[name],
    )
    expected = np.stack([pillow_function(image, row) for row, image in enumerate(to_pil_images(pixels))])
    return np.abs(batch_function(pixels.to(device)).cpu().numpy().astype(int) - expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_torch_resampling_matches_pillow(name, device):
    errors = compute_errors(name, device)
    assert resampling._validation_results and all(resampling._validation_results.values())
    assert errors.mean() < 0.1 and (errors > 1).mean() < 1e-3


def test_failed_validation_falls_back_to_pillow(device, monkeypatch, caplog):
    monkeypatch.setattr(resampling, "_round_levels", lambda levels: levels * 0.9)
    assert compute_errors("smaller", device).max() == compute_errors("smaller", device).max() == 0
    assert caplog.text.count("resizing runs on the CPU") == 1


def test_samples_are_copied_to_host_only_for_storage(small_generator, device, monkeypatch, tmp_path):
    runtime, transfer_counts = Runtime.create(device.type, "fp32"), Counter()
    renderer = Renderer.from_weights(
        small_generator, PerClass(generator="g", redraws=0, size=64), 0, FaceLocator(runtime)
    )
    renderer.batch_size, renderer.chunk_size = 100, 200
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "guide")
    guide = Embedder(tmp_path / "guide", runtime)
    requests = [SampleRequest(IdentitySpec(str(n), np.array([n % 10]), np.ones(1)), 0) for n in range(200)]

    def sample(requests):
        samples = list(filter(None, renderer.sample(requests)))
        return samples, guide.embed_pixels([sample.crop.pixels for sample in samples])

    sample(requests[:20])
    from_numpy, to_numpy = torch.from_numpy, torch.Tensor.numpy

    def count_transfer(direction, tensor):
        transfer_counts[direction] += tensor.dtype == torch.uint8
        return tensor

    with monkeypatch.context() as patch, Tape() as tape:
        patch.setattr(torch, "from_numpy", lambda array: count_transfer("to the device", from_numpy(array)))
        patch.setattr(torch.Tensor, "numpy", lambda tensor: to_numpy(count_transfer("to the host", tensor)))
        samples, embeddings = sample(requests)
    assert len(samples) > 100
    assert (transfer_counts["to the device"], transfer_counts["to the host"]) == (0, 2)
    assert len(tape.waits) <= 20
    stored = guide.embed_images([sample.crop.image for sample in samples])
    assert (stored * embeddings).sum(axis=1).min() > 0.999


@pytest.mark.gpu
def test_gpu_search_matches_cpu():
    vectors, groups = create_clustered_embeddings(2000, 5)
    actual, expected = (
        neighbours.Gallery(vectors, groups, device).find_nearest(vectors, groups) for device in (CUDA, neighbours.CPU)
    )
    assert actual[0] == pytest.approx(expected[0], abs=1e-5) and (actual[1] == expected[1]).mean() > 0.999
