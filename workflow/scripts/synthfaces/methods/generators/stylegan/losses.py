"""The losses of StyleGAN2, and IDnet's identity and batch-norm statistics (BNS) losses."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.resampling import interpolate_images
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.margins import CosFace

PATH_LENGTH_EMA_RATE = 0.01


def compute_generator_loss(fake_logits: Tensor) -> Tensor:
    """Return the non-saturating logistic loss (N,) for logits (N,)."""
    return F.softplus(-fake_logits)


def compute_discriminator_loss(fake_logits: Tensor, real_logits: Tensor) -> Tensor:
    """Return the logistic loss (N,) for two sets of logits (N,)."""
    return F.softplus(fake_logits) + F.softplus(-real_logits)


def compute_r1_penalty(discriminator: Callable[[Tensor], Tensor], real_images: Tensor) -> Tensor:
    """Return the squared norm (N,) of each logit's gradient with respect to `real_images` (N, 3, H, W)."""
    real_images = real_images.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(discriminator(real_images).sum(), real_images, create_graph=True)
    return gradient.square().sum(dim=(1, 2, 3))


def compute_path_lengths(images: Tensor, styles: Tensor, direction: Tensor) -> Tensor:
    """Return the norm (N,) of each Jacobian-vector product, as the root mean square over layers.

    Args:
        images: Generated images (N, 3, H, W).
        styles: The per-layer styles (N, layers, style_size) that generated them.
        direction: Standard normal noise with the shape of `images`.
    """
    projection = (images * direction).sum() / math.sqrt(images.shape[2] * images.shape[3])
    (gradient,) = torch.autograd.grad(projection, styles, create_graph=True)
    return gradient.square().sum(dim=2).mean(dim=1).sqrt()


def compute_path_length_penalty(lengths: Tensor, running_mean: Tensor) -> Tensor:
    """Update the 0-d `running_mean` in place, and return the squared deviations (N,) of `lengths` from it."""
    target = running_mean.clone().lerp(lengths.mean(), PATH_LENGTH_EMA_RATE)
    running_mean.copy_(target.detach())
    return (lengths - target).square()


class _ChannelMoments(torch.autograd.Function):
    """Mean and biased variance per channel. Its backward is one pass over memory, where autograd's is five."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        x_fp32 = x.float()
        mean = x_fp32.mean(dim=(0, 2, 3))
        ctx.save_for_backward(x, mean)
        return mean, (x_fp32 - mean[:, None, None]).square_().mean(dim=(0, 2, 3))

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_variance: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        count = x.numel() // len(mean)
        slope = 2 * grad_variance / count
        intercept = grad_mean / count - slope * mean
        return torch.addcmul(intercept[:, None, None], x, slope[:, None, None]).to(x.dtype)


class _BnsBatchNorm(nn.BatchNorm2d):
    """A batch norm that can record its BNS loss. A forward hook would recompile each block at every call."""

    is_recording = False

    def forward(self, x: Tensor) -> Tensor:
        if self.is_recording:
            mean, variance = _ChannelMoments.apply(x)
            self.bns_loss = ((mean - self.running_mean).square() + (variance - self.running_var).square()).mean()
        return super().forward(x)


class ThirdPlayer(nn.Module):
    """ID-3, IDnet's third player: a frozen recognizer with a CosFace head that is trained on generated images.

    Args:
        backbone: The recognizer. It is frozen and modified in place.
        class_count: Number of classes of the head.
        scale: CosFace's s.
    """

    def __init__(self, backbone: IResNet, class_count: int, scale: float) -> None:
        super().__init__()
        self.backbone = backbone.eval().requires_grad_(False)
        self.head = CosFace(backbone.shape.embedding_size, class_count, scale)
        for module in backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.__class__ = _BnsBatchNorm
        self.norms = [module for module in backbone.modules() if isinstance(module, _BnsBatchNorm)]

    def embed(self, images: Tensor) -> Tensor:
        """Return embeddings (N, D) of `images` (N, 3, H, W) in [-1, 1]."""
        return self.backbone(interpolate_images(images, self.backbone.shape.input_size))

    def embed_with_bns(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return embeddings (N, D) of `images` (N, 3, H, W), and the BNS loss of each batch-norm layer (layers,).

        A layer's loss is the squared error between the batch's and the running mean and variance, averaged over
        channels.
        """
        for norm in self.norms:
            norm.is_recording = True
        try:
            return self.embed(images), torch.stack([vars(norm).pop("bns_loss") for norm in self.norms])
        finally:
            for norm in self.norms:
                norm.is_recording = False
