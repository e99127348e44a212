"""ArcFace, AdaFace and random erasing."""

import math

import pytest
import torch
import torch.nn.functional as F

from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import erase_randomly
from synthfaces.networks.margins import AdaFace, ArcFace


def compute_reference_logits(head, embeddings, label, get_target_cosine):
    cosines = (F.normalize(embeddings) @ F.normalize(head.kernel, dim=0)).detach()
    for row, column in enumerate(label):
        cosines[row, column] = get_target_cosine(math.acos(cosines[row, column]), embeddings[row].norm().item())
    return 64 * cosines


def test_arcface_adds_margin_to_angle():
    head, embeddings, label = ArcFace(8, 5, 64), torch.randn(6, 8), torch.arange(6) % 5
    expected = compute_reference_logits(head, embeddings, label, lambda angle, _: math.cos(angle + 0.5))
    torch.testing.assert_close(head.compute_logits(embeddings, label, 0.5), expected, atol=1e-4, rtol=0)


def test_adaface_margins_depend_on_embedding_norm():
    head, label = AdaFace(8, 5, 64), torch.arange(6) % 5
    norms = torch.tensor([1.0, 15, 19, 22, 26, 60])
    embeddings = F.normalize(torch.randn(6, 8)) * norms[:, None]
    head.norm_std.fill_(3)
    mean, std = 0.99 * 20 + 0.01 * norms.mean().item(), 0.99 * 3 + 0.01 * norms.std().item()

    def get_target_cosine(angle, norm):
        quality = max(-1, min(1, (norm - mean) / (std / 0.333)))
        return math.cos(angle - 0.4 * quality) - (0.4 * quality + 0.4)

    expected = compute_reference_logits(head, embeddings, label, get_target_cosine)
    torch.testing.assert_close(head.compute_logits(embeddings, label, 0.4), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("head_class", [ArcFace, AdaFace])
def test_gradient_is_finite_at_cosine_one(head_class):
    head = head_class(8, 2, 64)
    head(head.kernel.detach().T * torch.tensor([[1], [-1]]), torch.arange(2), 0.5).backward()
    assert head.kernel.grad.isfinite().all()


def test_default_margin_depends_on_loss():
    overrides = {}, {"loss": "arcface"}, {"loss": "adaface", "recipe": "small"}, {"loss": "arcface", "margin": 0.35}
    assert [TrainedRecognizer(train_on="x", **override).margin for override in overrides] == [0.35, 0.5, 0.4, 0.35]


def test_random_erasing_fills_one_rectangle_with_given_probability():
    mask = erase_randomly(torch.zeros(600, 48, 48, 3, dtype=torch.uint8), 0.25).bool().any(dim=3)
    areas = mask.float().mean(dim=(1, 2))
    assert (mask == mask.any(dim=2, keepdim=True) & mask.any(dim=1, keepdim=True)).all()
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.05)
    assert 0.01 < areas[areas > 0].min() < 0.05 and 0.3 < areas.max() < 0.36
