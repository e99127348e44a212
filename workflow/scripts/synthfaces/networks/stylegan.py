"""The generators of StyleGAN2 (Karras et al., 2020) and StyleGAN (Karras et al., 2019), written from the papers."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.weights import read_weights, write_weights
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan_layers import (
    GAIN,
    SLOPE,
    EqualizedLinear,
    MappingNetwork,
    StyledConv,
    ToRgb,
    broadcast_per_channel,
)


class StyleMapping(MappingNetwork):
    """The generator's mapping network, with a moving average `w_avg` of its styles."""

    w_avg: Tensor

    def __init__(self, shape: StyleGanShape, classes: int) -> None:
        super().__init__(shape.latent_size, classes, shape.style_size, shape.mapping_layers, shape.mapping_rate)
        self.register_buffer("w_avg", torch.zeros(shape.style_size))

    def track_average(self, w: Tensor) -> None:
        """Update `w_avg` with the styles `w` (N, style_size)."""
        self.w_avg.lerp_(w.detach().mean(dim=0), 0.005)

    def truncate(self, w: Tensor, psi: float) -> Tensor:
        """Interpolate from `w_avg` (`psi=0`) to the styles `w` (`psi=1`)."""
        return self.w_avg.lerp(w, psi)


class SynthesisBlock(nn.Module):
    """The layers of one resolution. The 4x4 block has a learned constant instead of an upsampling convolution."""

    def __init__(self, shape: StyleGanShape, resolution: int) -> None:
        super().__init__()
        channels = shape.get_channel_count(resolution)
        if resolution == 4:
            self.const = nn.Parameter(torch.randn(channels, 4, 4))
        else:
            in_channels = shape.get_channel_count(resolution // 2)
            self.conv0 = StyledConv(in_channels, channels, shape, resolution, up=True)
        self.conv1 = StyledConv(channels, channels, shape, resolution, up=False)
        self.torgb = ToRgb(channels, shape)
        self.convs = [self.conv1] if resolution == 4 else [self.conv0, self.conv1]


def _upsample_image(image: Tensor) -> Tensor:
    """Upsample by 2 with the [1, 3, 3, 1] filter, which equals bilinear interpolation with zero padding."""
    padded = F.pad(image, [1, 1, 1, 1])
    return F.interpolate(padded, scale_factor=2.0, mode="bilinear")[:, :, 2:-2, 2:-2]


class StyleGan2Synthesis(nn.Module):
    """StyleGAN2's synthesis network, with skip connections to the RGB output."""

    def __init__(self, shape: StyleGanShape) -> None:
        super().__init__()
        self.blocks = []
        for power in range(2, shape.resolution.bit_length()):
            self.blocks.append(SynthesisBlock(shape, 2**power))
            self.add_module(f"b{2**power}", self.blocks[-1])
        self.style_count = 2 * len(self.blocks)

    def get_constant_noise(self) -> list[Tensor]:
        """Return the stored noise map (H, W) of each convolution."""
        return [conv.noise_const for block in self.blocks for conv in block.convs]

    def forward(self, styles: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Return images (N, 3, H, W).

        Args:
            styles: One style per image (N, style_size), or per image and layer (N, style_count, style_size).
            noise: One map (H, W) or (N, 1, H, W) per convolution. None samples new noise.
        """
        batch_size = len(styles)
        ws = [styles] * self.style_count if styles.ndim == 2 else styles.unbind(dim=1)
        if noise is None:
            noise = [torch.randn(batch_size, 1, *n.shape, device=n.device) for n in self.get_constant_noise()]
        x = self.blocks[0].const.expand(batch_size, -1, -1, -1).contiguous(memory_format=torch.channels_last)
        layer, image = 0, None
        for block in self.blocks:
            for conv in block.convs:
                x = conv(x, ws[layer], noise[layer])
                layer += 1
            rgb = block.torgb(x, ws[layer])
            image = rgb if image is None else rgb + _upsample_image(image)
        assert image is not None
        return image


class StyleGan2(nn.Module):
    """The StyleGAN2 generator, conditional on `classes` unless that is empty."""

    def __init__(self, shape: StyleGanShape, classes: Sequence[str]) -> None:
        super().__init__()
        self.shape, self.classes = shape, list(classes)
        self.mapping = StyleMapping(shape, len(classes))
        self.synthesis = StyleGan2Synthesis(shape)

    def forward(self, z: Tensor, label: Tensor | None, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Return RGB images (N, 3, H, W) in about [-1, 1] for `z` (N, latent_size) and int64 `label` (N,)."""
        return self.synthesis(self.mapping(z, label), noise)

    def save(self, path: Path) -> None:
        """Write the weights, the shape and the class names to `path`."""
        settings = {"shape": self.shape.model_dump(), "classes": self.classes}
        write_weights(path, "generator", self.state_dict(), settings)

    @classmethod
    def load(cls, path: Path) -> "StyleGan2":
        """Load a generator that `save` wrote."""
        state, settings = read_weights(path, "generator")
        generator = cls(StyleGanShape(**settings["shape"]), settings["classes"])
        generator.load_state_dict(state)
        return generator


class StyleGan1Layer(nn.Module):
    """Layer `index` of a StyleGAN checkpoint: convolution, noise, bias, activation and AdaIN."""

    weight: Tensor
    bias: Tensor
    noise_strength: Tensor
    noise_const: Tensor
    blur: Tensor

    def __init__(self, state: Mapping[str, Tensor], index: int) -> None:
        super().__init__()
        prefix = f"synthesis.layer{index}."
        tensors = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        self.is_first, self.upsamples, self.is_fused = index == 0, index > 0 and index % 2 == 0, "weight" in tensors
        if self.is_first:
            weight = tensors["first_layer"]
        elif self.is_fused:
            # Upsampling and a 3x3 convolution in one: the kernel summed over four shifts, transposed.
            kernel = tensors["weight"].permute(2, 3, 0, 1)
            weight = 4 * F.avg_pool2d(F.pad(kernel, [1, 1, 1, 1]), 2, 1) * GAIN / math.sqrt(9 * len(kernel))
        else:
            weight = tensors["conv.weight"] * GAIN / math.sqrt(tensors["conv.weight"][0].numel())
        kernel_1d = torch.tensor([1.0, 2.0, 1.0]) / 4
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("bias", tensors["epilogue.bias"])
        self.register_buffer("noise_strength", tensors["epilogue.apply_noise.weight"])
        self.register_buffer("noise_const", tensors["epilogue.apply_noise.noise"][0, 0])
        self.register_buffer("blur", torch.outer(kernel_1d, kernel_1d).repeat(len(self.bias), 1, 1, 1))
        style = tensors["epilogue.style_mod.dense.linear.weight"]
        self.affine = EqualizedLinear(style.shape[1], len(style))
        self.affine.load_state_dict({"weight": style, "bias": tensors["epilogue.style_mod.dense.wscale.bias"]})

    def forward(self, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
        if self.is_first:
            x = self.weight.expand(len(w), -1, -1, -1)
        elif self.is_fused:
            x = F.conv_transpose2d(x, self.weight, stride=2, padding=1)
        else:
            x = F.conv2d(F.interpolate(x, scale_factor=2.0) if self.upsamples else x, self.weight, padding=1)
        if self.upsamples:
            x = F.conv2d(x, self.blur, padding=1, groups=len(self.blur))
        # Instance normalisation amplifies rounding errors, so the rest runs in fp32.
        x = x.float()
        x = x + broadcast_per_channel(self.bias, x)
        x = F.leaky_relu_(x.addcmul_(noise, broadcast_per_channel(self.noise_strength, x)), SLOPE)
        x = x.sub_(x.mean(dim=(2, 3), keepdim=True))
        scale, shift = self.affine(w).chunk(2, dim=1)
        scale = (1 + scale) * torch.rsqrt(x.square().mean(dim=(2, 3)) + 1e-8)
        return x.mul_(broadcast_per_channel(scale, x)).add_(broadcast_per_channel(shift, x))


class StyleGan1Synthesis(nn.Module):
    """StyleGAN's synthesis network, built from the state dict `state`, for inference only."""

    to_rgb: Tensor
    rgb_bias: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        # `lod` is the number of final blocks that progressive growing did not reach.
        block_count = sum(key.endswith(".epilogue.bias") for key in state) // 2 - int(state.get("synthesis.lod", 0))
        self.style_count = 2 * block_count
        self.layers = [StyleGan1Layer(state, index) for index in range(self.style_count)]
        self.registered = nn.ModuleList(self.layers)
        weight = state[f"synthesis.output{block_count - 1}.conv.weight"]
        self.register_buffer("to_rgb", weight / math.sqrt(weight.shape[1]))
        self.register_buffer("rgb_bias", state[f"synthesis.output{block_count - 1}.bias"])

    def get_constant_noise(self) -> list[Tensor]:
        """Return the stored noise map (H, W) of each layer."""
        return [layer.noise_const for layer in self.layers]

    @torch.no_grad()
    def forward(self, styles: Tensor, noise: Sequence[Tensor]) -> Tensor:
        x = styles
        for index, layer in enumerate(self.layers):
            x = layer(x, styles if styles.ndim == 2 else styles[:, index], noise[index])
        return F.conv2d(x, self.to_rgb, self.rgb_bias)


class StyleGan1(nn.Module):
    """A pretrained StyleGAN generator, with the sampling interface and the mapping network of `StyleGan2`."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.classes: list[str] = []
        self.synthesis = StyleGan1Synthesis(state)
        style_size, latent_size = state["mapping.dense0.linear.weight"].shape
        layer_count = sum(key.startswith("mapping.") for key in state) // 2
        sizes = {"latent_size": latent_size, "style_size": style_size, "mapping_layers": layer_count}
        self.shape = StyleGanShape.model_validate({"resolution": len(self.synthesis.layers[-1].noise_const), **sizes})
        self.mapping = StyleMapping(self.shape, 0)
        mapping_state = {"w_avg": state["truncation.w_avg"]}
        for i in range(layer_count):
            # StyleGAN 1 has the activation's gain before the bias, and StyleGAN2 after it.
            mapping_state[f"fc{i}.weight"] = state[f"mapping.dense{i}.linear.weight"]
            mapping_state[f"fc{i}.bias"] = state[f"mapping.dense{i}.wscale.bias"] / GAIN
        self.mapping.load_state_dict(mapping_state)
