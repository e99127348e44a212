"""Device placement, tested with fake CUDA tensors, which have no values and raise if mixed with host tensors."""

import copy
import dataclasses

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from support import TINY_GENERATOR, TINY_RECOGNIZER
from synthfaces.methods.generators.stylegan import AdaSettings
from synthfaces.methods.generators.stylegan.discriminator import AdaptiveAugmentation, StyleGanDiscriminator
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.networks.stylegan_layers import Blur, blur_by_shifts

CUDA = torch.device("cuda", 0)
GENERATOR_SHAPE = StyleGanShape(**TINY_GENERATOR)


def run_on_fake_gpu(network, forward):
    """Move the parameters and buffers of `network` to a fake GPU, as `Module.to` would, and call `forward` on it."""
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        for module in network.modules():
            for tensors in module._parameters, module._buffers:
                tensors |= {
                    k: torch.empty(v.shape, dtype=v.dtype, device=CUDA) for k, v in tensors.items() if v is not None
                }
        return forward(network, torch.empty(4, 3, 32, 32, device=CUDA), torch.empty(4, dtype=torch.long, device=CUDA))


NETWORK_CASES = {
    "generator": (lambda _: StyleGan2(GENERATOR_SHAPE, "abc"), lambda net, x, label: net(x.new_empty(4, 8), label)),
    "discriminator": (lambda _: StyleGanDiscriminator(GENERATOR_SHAPE, 3), lambda net, x, label: net(x, label)),
    "augmenter": (lambda _: AdaptiveAugmentation(AdaSettings(), 32), lambda net, x, _: net(x)),
    "judge": (lambda dlib: copy.deepcopy(dlib.network), lambda net, x, _: net(x)),
    "third player": (
        lambda _: ThirdPlayer(IResNet(IResNetShape(**TINY_RECOGNIZER)), 3, 64),
        lambda net, x, label: net.head(net.embed_with_bns(x)[0], label, 0.2),
    ),
}


@pytest.mark.parametrize("name", NETWORK_CASES)
def test_network_output_stays_on_gpu(name, dlib):
    build_network, forward = NETWORK_CASES[name]
    assert run_on_fake_gpu(build_network(dlib), forward).device == CUDA


def test_fake_gpu_rejects_host_tensor():
    with pytest.raises(RuntimeError, match=r"(?i)device"):
        run_on_fake_gpu(torch.nn.Identity(), lambda _, x, __: x + torch.ones(32))


@pytest.mark.parametrize(("padding", "gain"), [(1, 4.0), (2, 1.0)])
def test_gpu_blur_matches_cpu(padding, gain):
    blur, x = Blur(padding, gain), torch.randn(2, 5, 9, 12)
    torch.testing.assert_close(blur_by_shifts(x, blur.taps, padding), blur(x))


def test_gpu_does_not_use_winograd(runtime):
    assert dataclasses.replace(runtime, devices=(CUDA,), precision="auto").arithmetic == "fp32"
