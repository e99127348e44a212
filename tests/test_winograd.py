import dataclasses

import pytest
import torch
import torch.nn.functional as F

from support import assert_close
from synthfaces.core import winograd
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.models.embedder import Embedder, embed_faceset


def convolve_directly(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


@pytest.fixture
def force_winograd(monkeypatch):
    """Use Winograd at any size, with the batch in several chunks."""
    for name in "MIN_CHANNELS", "MIN_TILES", "MIN_TILES_IN_INFERENCE", "MIN_PRODUCTS", "MAX_CHUNK_VALUES":
        monkeypatch.setattr(winograd, name, 1)
    monkeypatch.setattr(winograd, "MIN_CHUNK_TILES", 4)


@pytest.mark.parametrize("size", [(8, 16), (14, 7), (12, 4)])
def test_outputs_and_first_and_second_gradients_match_conv2d(force_winograd, size):
    tensors = torch.randn(5, 6, *size), torch.randn(9, 6, 3, 3), torch.randn(9)

    def compute_outputs(convolve):
        x, weight, bias = inputs = [tensor.clone().requires_grad_() for tensor in tensors]
        y = convolve(x, weight, bias)
        (gradient,) = torch.autograd.grad((y / 8).sin().sum(), x, create_graph=True)
        return y, gradient, *torch.autograd.grad(gradient.square().sum() + y.square().mean(), inputs)

    for actual, expected in zip(
        compute_outputs(winograd.convolve_3x3), compute_outputs(convolve_directly), strict=True
    ):
        assert_close(actual, expected, 5e-4)
    assert not torch.equal(winograd.convolve_3x3(*tensors), convolve_directly(*tensors))


def test_filter_cache_is_per_weight_and_odd_sizes_use_conv2d(force_winograd):
    x, weights = torch.randn(2, 4, 14, 14), list(torch.randn(2, 4, 4, 3, 3))
    with torch.inference_mode():
        for weight in weights * 2:
            assert_close(winograd.convolve_3x3(x, weight), convolve_directly(x, weight, None), 5e-4)
        assert torch.equal(winograd.convolve_3x3(x[..., :13], weight), convolve_directly(x[..., :13], weight, None))


@pytest.mark.parametrize("other", [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 5}])
def test_mode_intercepts_only_plain_3x3_convolutions(force_winograd, other):
    x, plain = torch.randn(2, 4, 16, 16), {"kernel_size": 3, "padding": 1}
    layers = torch.nn.Conv2d(4, 4, **plain), torch.nn.Conv2d(4, 4, **plain | other)
    with winograd.WinogradMode():
        fast, untouched = (layer(x) for layer in layers)
    assert_close(fast, layers[0](x), 5e-4)
    assert not torch.equal(fast, layers[0](x))
    assert torch.equal(untouched, layers[1](x))


def test_auto_precision_embeddings_match_fp32(orl_faces, dlib, runtime):
    exact = embed_faceset(orl_faces, dlib)
    fast = embed_faceset(orl_faces, Embedder("dlib", dataclasses.replace(runtime, precision="auto")))
    assert (exact != fast).any()
    mean = exact.mean(axis=0)
    assert (l2_normalize(exact - mean) * l2_normalize(fast - mean)).sum(axis=1).min() > 0.99999
