"""Margin-based softmax heads: CosFace (Wang et al., 2018), ArcFace (Deng et al., 2019), AdaFace (Kim et al., 2022)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Keeps cosines away from 1 and -1, where the gradient of acos is infinite.
EPS = 1e-3
# AdaFace's h.
NORM_CONCENTRATION = 0.333
# The weight of each batch in AdaFace's running statistics of the embedding norms.
NORM_MOMENTUM = 0.01


def _to_angles(cosines: Tensor) -> Tensor:
    return cosines.clamp(EPS - 1, 1 - EPS).acos()


class CosFace(nn.Module):
    """Softmax loss with an additive cosine margin.

    Call it outside autocast: `scale` amplifies differences between cosines that bf16 cannot represent.
    """

    def __init__(self, embedding_size: int, class_count: int, scale: float) -> None:
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(embedding_size, class_count) * 0.01)
        self.scale = scale

    def compute_logits(
        self, embeddings: Tensor, labels: Tensor, margin: float | Tensor, class_subset: Tensor | None = None
    ) -> Tensor:
        """Return the scaled logits with the margin applied, of shape (N, classes).

        Args:
            embeddings: Unnormalised, of shape (N, D).
            labels: int64 of shape (N,). With `class_subset`, they are indices into it.
            margin: A scalar.
            class_subset: The indices of the classes to compute logits for. By default all.
        """
        kernel = self.kernel if class_subset is None else self.kernel.index_select(1, class_subset)
        # Normalising the products instead of the kernel saves several passes over the kernel.
        norms = kernel.square().sum(dim=0).clamp(min=1e-24).sqrt()
        cosines = (F.normalize(embeddings) @ kernel / norms).clamp(-1, 1)
        return self.apply_margin(cosines, embeddings, labels, margin) * self.scale

    def apply_margin(self, cosines: Tensor, embeddings: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
        """Return `cosines` (N, classes) with the margin applied to the target class of each row."""
        return cosines - torch.zeros_like(cosines).scatter_(1, labels[:, None], 1.0).mul_(margin)

    def sample_classes(self, labels: Tensor, sample_rate: float) -> Tensor:
        """Return the sorted indices of the classes in `labels` and of random others (Partial FC; An et al., 2022).

        Their number depends only on `sample_rate` and the batch size, so tensor shapes are static.
        """
        class_count = self.kernel.shape[1]
        priorities = torch.rand(class_count, device=labels.device).index_fill_(0, labels, 2.0)
        sample_count = min(class_count, max(len(labels), round(sample_rate * class_count)))
        return priorities.topk(sample_count).indices.sort().values

    def forward(self, embeddings: Tensor, labels: Tensor, margin: float | Tensor, sample_rate: float = 1) -> Tensor:
        """Return the mean cross-entropy over a fraction `sample_rate` of the classes."""
        class_subset = self.sample_classes(labels, sample_rate) if sample_rate < 1 else None
        labels = labels if class_subset is None else torch.searchsorted(class_subset, labels)
        return F.cross_entropy(self.compute_logits(embeddings, labels, margin, class_subset), labels)


class _TargetMarginHead(CosFace):
    def compute_target_cosines(self, cosines: Tensor, embeddings: Tensor, margin: float | Tensor) -> Tensor:
        """Apply the margin to the `cosines` of the target classes, of shape (N, 1)."""
        raise NotImplementedError

    def apply_margin(self, cosines: Tensor, embeddings: Tensor, labels: Tensor, margin: float | Tensor) -> Tensor:
        target_cosines = self.compute_target_cosines(cosines.gather(1, labels[:, None]), embeddings, margin)
        return cosines.scatter(1, labels[:, None], target_cosines)


class ArcFace(_TargetMarginHead):
    """Softmax loss with an additive angular margin."""

    def compute_target_cosines(self, cosines: Tensor, embeddings: Tensor, margin: float | Tensor) -> Tensor:
        return (_to_angles(cosines) + margin).cos()


class AdaFace(_TargetMarginHead):
    """Softmax loss whose angular and cosine margins adapt to the embedding norm, a proxy for image quality."""

    norm_mean: Tensor
    norm_std: Tensor

    def __init__(self, embedding_size: int, class_count: int, scale: float) -> None:
        super().__init__(embedding_size, class_count, scale)
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))

    def compute_target_cosines(self, cosines: Tensor, embeddings: Tensor, margin: float | Tensor) -> Tensor:
        norms = embeddings.detach().norm(dim=1, keepdim=True).clamp(EPS, 100)
        self.norm_mean.lerp_(norms.mean(), NORM_MOMENTUM)
        self.norm_std.lerp_(norms.std(), NORM_MOMENTUM)
        quality = (NORM_CONCENTRATION * (norms - self.norm_mean) / (self.norm_std + EPS)).clamp(-1, 1)
        return (_to_angles(cosines) - margin * quality).clamp(EPS, math.pi - EPS).cos() - margin * (1 + quality)


HEADS = {"cosface": CosFace, "arcface": ArcFace, "adaface": AdaFace}
