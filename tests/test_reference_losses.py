"""The losses and their gradients against values from StyleGAN2-ADA's and IDnet's code."""

import pytest
import torch

from support import assert_close, generate_reference_weights, load_tensors
from synthfaces.core.resampling import normalize_pixels
from synthfaces.methods.generators.stylegan import losses
from synthfaces.methods.generators.stylegan.losses import ThirdPlayer
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import CosFace
from synthfaces.networks.shapes import IResNetShape
from test_reference_networks import build_reference_stylegan


@pytest.fixture
def gan(reference, device_runtime):
    generator, discriminator = (
        device_runtime.move_to_device(build_reference_stylegan(reference / f"losses/{name}.json"))
        for name in ("g32", "d32")
    )
    return generator, discriminator, load_tensors(reference / "losses/gan.npz")


def assert_gradient_norms(loss, network, names, expected):
    parameters = [network.get_parameter(str(name)) for name in names]
    gradients = torch.autograd.grad(loss.mean(), parameters, materialize_grads=True)
    assert_close(torch.stack([gradient.norm() for gradient in gradients]), expected, 1e-3)


def test_generator_loss_matches_reference(gan):
    generator, discriminator, expected = gan
    fakes = generator(expected["z"], expected["label"], generator.synthesis.get_constant_noise())
    loss = losses.compute_generator_loss(discriminator(fakes, expected["label"]))
    assert_close(fakes, expected["fake"])
    assert_close(loss, expected["g_loss"])
    assert_gradient_norms(loss, generator, expected["g_parameters"], expected["g_main_grad_norms"])


def test_single_pass_discriminator_loss_matches_reference(gan):
    _, discriminator, expected = gan
    images, label = (
        torch.cat([expected["fake"], expected["real"]]),
        torch.cat([expected["label"], expected["real_label"]]),
    )
    fake_logits, real_logits = discriminator(images, label, parts=2).chunk(2)
    loss = losses.compute_discriminator_loss(fake_logits, real_logits)
    assert_close(fake_logits, expected["fake_logits"])
    assert_close(real_logits, expected["real_logits"])
    assert_close(loss, expected["d_loss"])
    assert_gradient_norms(loss, discriminator, expected["d_parameters"], expected["d_main_grad_norms"])


def test_r1_penalty_matches_reference(gan):
    _, discriminator, expected = gan
    penalty = losses.compute_r1_penalty(lambda images: discriminator(images, expected["real_label"]), expected["real"])
    assert_close(penalty, expected["r1_penalty"], 1e-3)
    assert_gradient_norms(penalty * 10 / 2, discriminator, expected["d_parameters"], expected["d_reg_grad_norms"])


def test_path_length_penalty_matches_reference(gan):
    generator, _, expected = gan
    # One activation is within fp32 rounding of zero, so its slope depends on the summation order.
    generator.double()
    styles = generator.mapping(expected["z"][:4].double(), expected["label"][:4])[:, None].repeat(1, 8, 1)
    images = generator.synthesis(styles, generator.synthesis.get_constant_noise())
    lengths, mean = (
        losses.compute_path_lengths(images, styles, expected["pl_noise"]),
        expected["pl_mean_before"].double(),
    )
    penalty = losses.compute_path_length_penalty(lengths, mean)
    assert_close(lengths, expected["pl_lengths"], 1e-3)
    assert_close(mean, expected["pl_mean_after"])
    assert_close(penalty, expected["pl_penalty"], 1e-3)
    assert_gradient_norms(2 * penalty, generator, expected["g_parameters"], expected["g_reg_grad_norms"])


@pytest.mark.parametrize("case", range(3))
def test_cosface_matches_reference(reference, case, device_runtime):
    expected = load_tensors(reference / "losses/cosface.npz")
    head, margin = CosFace(512, 12, float(expected["scale"])), float(expected["margins"][case])
    head.load_state_dict({"kernel": expected["kernel"]})
    features = expected["features"].requires_grad_()
    loss = head(features, expected["label"], margin)
    loss.backward()
    assert_close(head.compute_logits(features, expected["label"], margin), expected["logits"][case])
    assert_close(loss, expected["loss"][case])
    assert_close(features.grad, expected["features_grad"][case], 1e-3)
    assert_close(head.kernel.grad, expected["kernel_grad"][case], 1e-3)


def test_bns_loss_matches_reference(reference, device_runtime):
    expected, backbone = load_tensors(reference / "losses/bns.npz"), IResNet(IResNetShape())
    backbone.load_state_dict(generate_reference_weights(reference / "networks/iresnet50.json"))
    images = normalize_pixels(expected["image"]).requires_grad_()
    _, layer_losses = device_runtime.move_to_device(ThirdPlayer(backbone, 2, 64)).embed_with_bns(images)
    layer_losses.mean().backward()
    assert_close(layer_losses, expected["mean_terms"] + expected["var_terms"])
    assert_close(layer_losses.mean(), expected["loss"])
    assert_close(images.grad.flatten(1).norm(dim=1), expected["input_grad_norms"], 1e-3)
