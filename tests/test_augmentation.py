"""Adaptive discriminator augmentation (ADA), and the recognizer's batched RandAugment."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import functional as TF

from support import TINY_GENERATOR, assert_close
from synthfaces.methods.generators.stylegan import AdaSettings
from synthfaces.methods.generators.stylegan.discriminator import AdaptiveAugmentation, StyleGanDiscriminator
from synthfaces.methods.generators.stylegan.losses import compute_r1_penalty
from synthfaces.methods.recognizers.iresnet import training
from synthfaces.networks.shapes import StyleGanShape


def create_ada(p, size=32, **settings):
    augment = AdaptiveAugmentation(AdaSettings(**settings), size)
    augment.p.fill_(p)
    return augment


def test_ada_is_identity_at_p_zero():
    images = torch.rand(4, 3, 32, 32) * 2 - 1
    assert_close(create_ada(0)(images)[..., 5:-5, 5:-5], images[..., 5:-5, 5:-5])
    smooth = F.interpolate(torch.rand(4, 3, 4, 4), size=32, mode="bicubic")
    assert_close(create_ada(0)(smooth), smooth, 0.01)


def test_ada_identity_rate_matches_operation_probabilities():
    p, images = 0.1, F.interpolate(torch.rand(1, 3, 8, 8), size=32, mode="bicubic").expand(3000, -1, -1, -1)
    unchanged = (create_ada(p)(images) - images)[..., 5:-5, 5:-5].abs().amax(dim=(1, 2, 3)) < 1e-4
    # A flip is the identity with probability 1/2, and a 90-degree rotation with probability 1/4.
    assert unchanged.float().mean() == pytest.approx((1 - p) ** 9 * (1 - p / 2) ** 2 * (1 - 0.75 * p), abs=0.025)


def test_r1_gradient_through_ada_matches_finite_difference():
    discriminator = StyleGanDiscriminator(StyleGanShape(**TINY_GENERATOR), 3).double()
    augment, reals, label = create_ada(0.8).double(), torch.randn(4, 3, 32, 32).double(), torch.tensor([0, 1, 2, 0])

    def compute_penalty():
        torch.manual_seed(1)
        return compute_r1_penalty(lambda images: discriminator(augment(images), label), reals).mean()

    for weight in discriminator.b32.fromrgb.weight, discriminator.b16.conv1.weight:
        direction, step = torch.randn_like(weight), 1e-8
        (gradient,) = torch.autograd.grad(compute_penalty(), weight)
        weight.data += step * direction
        upper_penalty = compute_penalty().item()
        weight.data -= 2 * step * direction
        slope = (upper_penalty - compute_penalty().item()) / (2 * step)
        assert abs(slope) > 1e-9
        assert (gradient * direction).sum().item() == pytest.approx(slope, rel=1e-4)


def test_ada_passes_gradcheck_and_gradgradcheck():
    augment = create_ada(0.8, size=16).double()

    def augment_and_square(images):
        torch.manual_seed(1)
        return augment(images).square()

    images = torch.randn(2, 3, 16, 16).double().requires_grad_()
    assert torch.autograd.gradcheck(augment_and_square, images, fast_mode=True)
    assert torch.autograd.gradgradcheck(augment_and_square, images, fast_mode=True)


def test_ada_p_tracks_real_logit_sign_up_to_max_p():
    augment, history = create_ada(0, max_p=0.25, ramp_kimg=1), []
    for step, sign in enumerate([0.9] * 16 + [0.1] * 16):
        augment.update_probability(torch.tensor(sign), augment.get_step_size(step, batch_size=25))
        history.append(augment.p.item())
    assert history[3::4] == pytest.approx([0.1, 0.2, 0.25, 0.25, 0.15, 0.05, 0, 0])


@pytest.mark.parametrize(
    ("batched", "reference"),
    [
        (training.adjust_brightness, lambda image, magnitude: TF.adjust_brightness(image, 1 + 0.03 * magnitude)),
        (training.adjust_saturation, lambda image, magnitude: TF.adjust_saturation(image, 1 + 0.03 * magnitude)),
        (training.adjust_contrast, lambda image, magnitude: TF.adjust_contrast(image, 1 + 0.03 * magnitude)),
        (training.adjust_sharpness, lambda image, magnitude: TF.adjust_sharpness(image, 1 + 0.03 * magnitude)),
        (training.posterize, lambda image, magnitude: TF.posterize(image, 8 - round(abs(magnitude) / 7.5))),
        (training.solarize, lambda image, magnitude: TF.solarize(image, 255 - 8.5 * abs(magnitude))),
        (training.rotate, lambda image, magnitude: TF.rotate(image, magnitude)),
        (
            training.translate_x,
            lambda image, magnitude: TF.affine(image, 0, [int(112 * 150 / 331 * magnitude / 30), 0], 1, [0, 0]),
        ),
        (
            training.shear_x,
            lambda image, magnitude: TF.affine(
                image, 0, [0, 0], 1, [torch.tensor(0.01 * magnitude).atan().rad2deg().item(), 0], center=[0, 0]
            ),
        ),
    ],
)
def test_batched_operations_match_torchvision(batched, reference):
    images, magnitudes = torch.randint(256, (4, 3, 112, 112), dtype=torch.uint8), [16, -16, 1, -7]
    expected = torch.stack([reference(image, magnitude) for image, magnitude in zip(images, magnitudes, strict=True)])
    errors = (batched(images, torch.tensor(magnitudes).float()).int() - expected).abs()
    assert (errors > 1).float().mean() < 0.01


def test_rand_augment_samples_operations_per_image():
    images = torch.randint(40, 200, (1, 32, 32, 3), dtype=torch.uint8).expand(1300, -1, -1, -1)
    augmented = training.rand_augment(images, 1, 16)
    assert 0.05 < (augmented == images).flatten(1).all(dim=1).float().mean() < 0.2
    assert len(training.rand_augment(images[:200], 4, 16).unique(dim=0)) > 190
    assert torch.equal(training.rand_augment(images, 0, 16), images)
