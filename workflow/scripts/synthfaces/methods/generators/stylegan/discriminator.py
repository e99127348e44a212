"""StyleGAN2-ADA's discriminator, and the adaptive augmentation of its inputs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.fusion import fusable
from synthfaces.methods.generators.stylegan.settings import AdaSettings
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan_layers import EqualizedConv2d, EqualizedLinear, MappingNetwork, activate

# The low-pass filter of the wavelet Symlet 6.
SYM6 = (
    0.0154041093, 0.0034907121, -0.1179901111, -0.0483117426, 0.4910559419, 0.7876411410,
    0.3379294217, -0.0726375228, -0.0210602925, 0.0447249018, 0.0017677119, -0.0078007083,
)  # fmt: skip
# Pixels beyond each edge that the filter reads.
FILTER_MARGIN = len(SYM6) // 4
# Steps between adjustments of the augmentation probability.
ADA_INTERVAL = 4
# ATen's codes for grid_sample's interpolation and padding modes.
BILINEAR, REFLECTION = 0, 2


class DownBlock(nn.Module):
    """A residual block that halves the resolution. The first block also converts RGB to features."""

    def __init__(self, in_channels: int, out_channels: int, is_first: bool) -> None:
        super().__init__()
        self.fromrgb = EqualizedConv2d(3, in_channels, 1) if is_first else nn.Identity()
        self.conv0 = EqualizedConv2d(in_channels, in_channels, 3)
        self.conv1 = EqualizedConv2d(in_channels, out_channels, 3, down=True, gain=math.sqrt(0.5))
        self.skip = EqualizedConv2d(in_channels, out_channels, 1, down=True, bias=False, gain=math.sqrt(0.5))

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        x = self.fromrgb(x)
        return self.skip(x) + self.conv1(self.conv0(x))


def append_minibatch_std(x: Tensor, group: int, parts: int) -> Tensor:
    """Append the minibatch standard deviation as a channel.

    Args:
        x: Features (N, C, H, W) of `parts` concatenated batches.
        group: Maximum number of samples over which each standard deviation is computed.
        parts: Number of batches in `x`. No group spans two of them.

    Returns:
        Features (N, C + 1, H, W).
    """
    batch, _, height, width = x.shape
    group = math.gcd(group, batch // parts)
    grouped = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(0, (parts, group, -1))
    std = (grouped.var(dim=1, correction=0) + 1e-8).sqrt().mean(dim=(2, 3, 4))
    channel = std[:, None].expand(-1, group, -1).reshape(batch, 1, 1, 1)
    return torch.cat([x, channel.to(x.dtype).expand(-1, -1, height, width)], dim=1)


class DiscriminatorEpilogue(nn.Module):
    """Maps features (N, channels + 1, 4, 4) to vectors (N, channels)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = EqualizedConv2d(channels + 1, channels, 3)
        self.fc = EqualizedLinear(channels * 16, channels)
        self.out = EqualizedLinear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(activate(self.fc(self.conv(x).flatten(1))))


class StyleGanDiscriminator(nn.Module):
    """StyleGAN2's residual discriminator, conditioned by projection (Miyato and Koyama, 2018).

    Args:
        shape: The generator's resolution and channel counts.
        class_count: Number of classes.
        group: Group size of the minibatch standard deviation.
    """

    def __init__(self, shape: StyleGanShape, class_count: int, group: int = 4) -> None:
        super().__init__()
        self.group = group
        self.blocks = []
        for power in range(shape.resolution.bit_length() - 1, 2, -1):
            size = 2**power
            block = DownBlock(
                shape.get_channel_count(size), shape.get_channel_count(size // 2), size == shape.resolution
            )
            self.add_module(f"b{size}", block)
            self.blocks.append(block)
        self.mapping = MappingNetwork(0, class_count, shape.get_channel_count(4), layers=8, rate=0.01)
        self.b4 = DiscriminatorEpilogue(shape.get_channel_count(4))

    def extract_features(self, images: Tensor, parts: int = 1) -> Tensor:
        """Return unconditional features (N, C) of `images` (N, 3, H, W), given as `parts` separate batches."""
        x = images.contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            x = block(x)
        return self.b4(append_minibatch_std(x, self.group, parts))

    def forward(self, images: Tensor, labels: Tensor, parts: int = 1) -> Tensor:
        """Return logits (N,) for `images` (N, 3, H, W) and int64 `labels` (N,), given as `parts` separate batches."""
        features = self.extract_features(images, parts)
        return (features * self.mapping(None, labels)).sum(dim=1) / math.sqrt(features.shape[1])


class _GridSample(torch.autograd.Function):
    """grid_sample with double backward, which torch lacks on some versions and devices.

    The operation is linear in the image, so it and its transpose are each other's gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, input_shape: torch.Size, transposed: bool) -> Tensor:
        ctx.grid, ctx.input_shape, ctx.transposed = grid, input_shape, transposed
        if not transposed:
            return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
        backward = torch.ops.aten.grid_sampler_2d_backward
        return backward(x, x.new_zeros(input_shape), grid, BILINEAR, REFLECTION, False, [True, False])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _GridSample.apply(grad, ctx.grid, ctx.input_shape, not ctx.transposed), None, None, None


def _build_downsampling_matrix(size: int, margin: int) -> Tensor:
    """Return the matrix (size, 2 * (size + 2 * margin)) that low-pass filters, decimates and crops a line."""
    taps = torch.tensor(SYM6) / sum(SYM6)
    positions = 2 * torch.arange(size)[:, None] + torch.arange(len(taps)) - len(taps) // 2 + 1 + 2 * margin
    return torch.zeros(size, 2 * (size + 2 * margin)).scatter_(1, positions, taps.expand(size, -1))


def _build_upsampling_matrix(size: int) -> Tensor:
    """Return the matrix (2 * size, size) that upsamples a line with reflection padding. Downsampling inverts it."""
    line = torch.eye(size)
    mirrored = torch.cat([line[:FILTER_MARGIN].flip(0), line, line[-FILTER_MARGIN:].flip(0)])
    return (2 * _build_downsampling_matrix(size + 2 * FILTER_MARGIN, FILTER_MARGIN).t() @ mirrored)[
        4 * FILTER_MARGIN : -4 * FILTER_MARGIN
    ]


def _build_rotation(angle: Tensor) -> Tensor:
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)


def _build_scaling(x: Tensor, y: Tensor) -> Tensor:
    return torch.diag_embed(torch.stack([x, y], dim=1))


class AdaptiveAugmentation(nn.Module):
    """Adaptive discriminator augmentation (Karras et al., 2020): blitting, geometry and color.

    It never synchronizes with the host, and supports the double backward of the R1 penalty.

    Attributes:
        p: Probability of each operation.
        signs: Sum of the mean signs of real logits since the last adjustment of `p`.
    """

    p: Tensor
    signs: Tensor
    upsampling: Tensor
    downsampling: Tensor
    gray_projection: Tensor
    gray_cross: Tensor

    def __init__(self, settings: AdaSettings, resolution: int) -> None:
        super().__init__()
        self.settings, self.resolution = settings, resolution
        self.register_buffer("p", torch.zeros([]))
        self.register_buffer("signs", torch.zeros([]))
        self.register_buffer("upsampling", _build_upsampling_matrix(resolution), persistent=False)
        self.register_buffer("downsampling", _build_downsampling_matrix(resolution, FILTER_MARGIN), persistent=False)
        # Projection on the gray axis of RGB space, and the cross product with that axis.
        self.register_buffer("gray_projection", torch.full([3, 3], 1 / 3), persistent=False)
        cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
        self.register_buffer("gray_cross", cross, persistent=False)

    def get_step_size(self, step: int, batch_size: int) -> float:
        """Return the magnitude of the change to `p` at `step`, which is 0 between adjustments."""
        is_adjusted = (step + 1) % ADA_INTERVAL == 0
        return is_adjusted * ADA_INTERVAL * batch_size / (self.settings.ramp_kimg * 1000)

    def update_probability(self, mean_sign: Tensor, step_size: float | Tensor) -> None:
        """Raise `p` by `step_size` if the mean sign of the real logits exceeds the target, and lower it otherwise."""
        self.signs += mean_sign
        self.p += step_size * (self.signs / ADA_INTERVAL - self.settings.target).sign()
        self.p.clamp_(0, self.settings.max_p)
        self.signs *= step_size == 0

    def forward(self, images: Tensor) -> Tensor:
        """Augment float `images` (N, 3, H, W)."""
        if self.settings.max_p == 0:
            return images
        with torch.autocast(images.device.type, enabled=False):
            return self._transform_colors(self._transform_geometry(images))

    def _mask_randomly(self, values: Tensor, p: Tensor | None = None) -> Tensor:
        """Keep each row of `values` with probability `p`, and otherwise zero it, which is the identity transform."""
        samples = torch.rand(len(values), *[1] * (values.ndim - 1), device=values.device)
        return values * (samples < (self.p if p is None else p))

    def _sample_uniform(self, *shape: int) -> Tensor:
        return self.p.new_empty(shape).uniform_(-1, 1)

    def _sample_normal(self, *shape: int) -> Tensor:
        return self.p.new_empty(shape).normal_()

    def _sample_integers(self, high: int, count: int) -> Tensor:
        return self.p.new_empty(count).random_(high)

    def _transform_geometry(self, images: Tensor) -> Tensor:
        count, size = len(images), self.resolution
        # At least one of the two rotations applies with probability p.
        p_rotate = 1 - (1 - self.p).sqrt()
        flip = 1 - 2 * self._mask_randomly(self._sample_integers(2, count))
        quarter_turns = self._mask_randomly(self._sample_integers(4, count))
        integer_shift = self._mask_randomly((self._sample_uniform(count, 2) * 0.125 * size).round())
        scale = self._mask_randomly(self._sample_normal(count) * 0.2).exp2()
        anisotropy = self._mask_randomly(self._sample_normal(count) * 0.2).exp2()
        pre_angle, post_angle = (self._mask_randomly(self._sample_uniform(count) * math.pi, p_rotate) for _ in range(2))
        shift = self._mask_randomly(self._sample_normal(count, 2) * 0.125 * size)

        # The inverse transform, from output to input pixels, with the origin at the center.
        blit = _build_scaling(flip, torch.ones_like(flip)) @ _build_rotation(quarter_turns * math.pi / 2)
        scaling = _build_scaling(scale * anisotropy, scale / anisotropy)
        linear = blit @ _build_rotation(pre_angle) @ scaling @ _build_rotation(post_angle)
        offset = blit @ integer_shift[:, :, None] + linear @ shift[:, :, None]
        padded_size = size + 2 * FILTER_MARGIN
        theta = torch.cat([linear * (padded_size / size), offset * (2 / size)], dim=2)
        grid = F.affine_grid(theta, [count, 3, 2 * padded_size, 2 * padded_size], align_corners=False)

        upsampled = self.upsampling @ images @ self.upsampling.t()
        return self.downsampling @ _GridSample.apply(upsampled, grid, upsampled.shape, False) @ self.downsampling.t()

    def _transform_colors(self, images: Tensor) -> Tensor:
        count = len(images)
        brightness, contrast, luma_flip, hue, saturation = (
            self._mask_randomly(values)[:, None, None]
            for values in (
                self._sample_normal(count) * 0.2,
                self._sample_normal(count) * 0.5,
                self._sample_integers(2, count),
                self._sample_uniform(count) * math.pi,
                self._sample_normal(count),
            )
        )
        # The luma flip acts along the gray axis; hue and saturation act across it.
        chroma = hue.cos() * (torch.eye(3, device=images.device) - self.gray_projection) + hue.sin() * self.gray_cross
        matrix = contrast.exp2() * ((1 - 2 * luma_flip) * self.gray_projection + saturation.exp2() * chroma)
        return (matrix @ (images.flatten(2) + brightness)).view(images.shape)
