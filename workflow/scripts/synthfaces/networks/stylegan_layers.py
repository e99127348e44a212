"""StyleGAN2's building blocks (Karras et al., 2020), all with equalised learning rates.

Parameters are named and shaped as in StyleGAN2-ADA's checkpoints.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.fusion import fusable
from synthfaces.networks.shapes import StyleGanShape

# The negative slope of the leaky ReLU, and the gain that restores the variance after it.
SLOPE = 0.2
GAIN = math.sqrt(2)


def blur_by_shifts(x: Tensor, taps: Tensor, padding: int) -> Tensor:
    """Filter `x` (N, C, H, W) with the [1, 3, 3, 1] kernel `taps` (4, 4), as a sum of shifted views.

    On a GPU, cuDNN's grouped 4x4 convolution would take two thirds of a training step.
    """
    x = F.pad(x, [padding] * 4)
    for axis in 2, 3:
        a, b, c, d = (x.narrow(axis, start, x.shape[axis] - 3) for start in range(4))
        x = torch.add(a + d, b + c, alpha=3)
    return x * taps[0, 0]


class _BlurFunction(torch.autograd.Function):
    """A blur whose backward pass is the same blur, which holds for a symmetric kernel.

    This avoids the slow generic double backward of a grouped convolution in the R1 and path length penalties.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, padding: int) -> Tensor:
        ctx.taps, ctx.padding = taps, padding
        x = x.contiguous(memory_format=torch.channels_last)
        if x.is_cuda:
            return blur_by_shifts(x, taps, padding)
        channels = x.shape[1]
        kernel = taps.to(x.dtype).expand(channels, 1, 4, 4)
        return F.conv2d(x, kernel, padding=padding, groups=channels)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _BlurFunction.apply(grad, ctx.taps, 3 - ctx.padding), None, None


class Blur(nn.Module):
    """The [1, 3, 3, 1] low-pass filter that accompanies upsampling and downsampling."""

    taps: Tensor

    def __init__(self, padding: int, gain: float = 1.0) -> None:
        super().__init__()
        kernel_1d = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
        self.register_buffer("taps", torch.outer(kernel_1d, kernel_1d) * gain, persistent=False)
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return _BlurFunction.apply(x, self.taps, self.padding)


class EqualizedLinear(nn.Module):
    """A linear layer with the learning rate multiplier `rate`.

    Autocast is disabled, because styles and logits are small and sensitive to rounding.
    """

    def __init__(self, in_features: int, out_features: int, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_features, in_features) / rate)
        self.bias = nn.Parameter(torch.full([out_features], bias))
        self.rate, self.scale = rate, rate / math.sqrt(in_features)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(self.weight.dtype)
            return torch.addmm(self.bias, x, self.weight.t(), beta=self.rate, alpha=self.scale)

    def embed_labels(self, label: Tensor) -> Tensor:
        """Return the output (N, out_features) for the one-hot encoding of int64 `label` (N,), by indexing."""
        return self.weight.t()[label] * self.scale + self.bias * self.rate


def activate(x: Tensor) -> Tensor:
    """Apply the leaky ReLU and its gain."""
    return F.leaky_relu(x, SLOPE) * GAIN


def clamp_activations(x: Tensor, limit: float | None) -> Tensor:
    """Clamp `x` to [-limit, limit], in place unless it requires a gradient. None disables clamping."""
    return x if limit is None else F.hardtanh(x, -limit, limit, inplace=not x.requires_grad)


def _normalize_second_moment(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=1, keepdim=True) + 1e-8)


class MappingNetwork(nn.Module):
    """An MLP from a latent (N, latent_size), an int64 class label (N,) or both to a vector (N, size)."""

    def __init__(self, latent_size: int, classes: int, size: int, layers: int, rate: float) -> None:
        super().__init__()
        self.embed = EqualizedLinear(classes, size) if classes else None
        in_features = latent_size + (size if classes else 0)
        self.layers = [EqualizedLinear(size if i else in_features, size, rate) for i in range(layers)]
        for i, layer in enumerate(self.layers):
            self.add_module(f"fc{i}", layer)

    def forward(self, z: Tensor | None, label: Tensor | None) -> Tensor:
        features = [] if z is None else [z]
        if self.embed is not None and label is not None:
            features.append(self.embed.embed_labels(label))
        x = torch.cat([_normalize_second_moment(feature) for feature in features], dim=1)
        for layer in self.layers:
            x = activate(layer(x))
        return x


def broadcast_per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` (..., C) to (..., C, 1, 1), in the dtype of `like`."""
    return values.to(like.dtype)[..., None, None]


class StyledConv(nn.Module):
    """A modulated, demodulated 3x3 convolution with noise, bias and activation."""

    noise_const: Tensor

    def __init__(self, in_channels: int, out_channels: int, shape: StyleGanShape, resolution: int, up: bool) -> None:
        super().__init__()
        self.limit = shape.activation_clamp
        self.affine = EqualizedLinear(shape.style_size, in_channels, bias=1.0)
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, 3, 3))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.noise_strength = nn.Parameter(torch.zeros([]))
        self.register_buffer("noise_const", torch.randn(resolution, resolution))
        self.blur = Blur(padding=1, gain=4.0) if up else None

    @fusable
    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        style = self.affine(w)
        # Scaling activations instead of weights lets the whole batch share one convolution.
        x = x * broadcast_per_channel(style, x)
        if self.blur is None:
            x = F.conv2d(x, self.weight, padding=1)
        else:
            x = self.blur(F.conv_transpose2d(x, self.weight.transpose(0, 1), stride=2))
        with torch.autocast(x.device.type, enabled=False):
            variance = style.square() @ self.weight.square().sum(dim=(2, 3)).t()
        # Leaky ReLU commutes with its gain, so the gain is applied to the small tensors.
        demodulation = broadcast_per_channel(GAIN * torch.rsqrt(variance + 1e-8), x)
        x = x * demodulation if x.requires_grad else x.mul_(demodulation)
        x += (noise * (GAIN * self.noise_strength)).to(x.dtype)
        x += broadcast_per_channel(GAIN * self.bias, x)
        return clamp_activations(F.leaky_relu_(x, SLOPE), self.limit)


class ToRgb(nn.Module):
    """A modulated 1x1 convolution without demodulation, as one matrix product per image."""

    def __init__(self, in_channels: int, shape: StyleGanShape) -> None:
        super().__init__()
        self.limit = shape.activation_clamp
        self.affine = EqualizedLinear(shape.style_size, in_channels, bias=1.0)
        self.weight = nn.Parameter(torch.randn(3, in_channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(3))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        weights = self.affine(w)[:, :, None] * self.weight.flatten(1).t() / math.sqrt(channels)
        pixels = x.permute(0, 2, 3, 1).reshape(batch, height * width, channels)
        rgb = clamp_activations(torch.bmm(pixels, weights) + self.bias, self.limit)
        return rgb.view(batch, height, width, 3).permute(0, 3, 1, 2)


class EqualizedConv2d(nn.Module):
    """The discriminator's convolution. `down` halves the resolution, and `bias` adds a bias and a leaky ReLU."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel: int, down: bool = False, bias: bool = True, gain: float = 1.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_channels, in_channels, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.blur = Blur(padding=kernel // 2 + 1) if down else None
        self.stride = 2 if down else 1
        self.gain = gain * GAIN if bias else gain
        self.scale = self.gain / math.sqrt(in_channels * kernel * kernel)

    def forward(self, x: Tensor) -> Tensor:
        if self.blur is not None:
            x = self.blur(x)
        bias = None if self.bias is None else self.bias * self.gain
        if self.weight.shape[2] == 1:
            # Subsampling first is equivalent to a strided 1x1 convolution; see `iresnet.StridedProjection`.
            x = F.conv2d(x[:, :, :: self.stride, :: self.stride], self.weight * self.scale, bias)
        else:
            x = F.conv2d(x, self.weight * self.scale, bias, self.stride, padding=int(self.stride == 1))
        return x if bias is None else F.leaky_relu_(x, SLOPE)
