"""The deformer: decodes head and background textures in a canonical pose, then warps, relights and composites them.

A change of pose is far from linear in pixels, so a small network renders it as a blur. In a displacement field it
is nearly linear, so a Gaussian over the codes gives sharp faces. The idea is that of active appearance models
(Cootes, Edwards and Taylor, 2001) and deforming autoencoders (Shu et al., 2018).
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.weights import read_weights, write_weights
from synthfaces.methods.generators.deformer import DeformerShape

KIND = "deformer"
FIRST_SIDE, KNOTS = 8, 9
# The scale of one unit of a field: a displacement as a fraction of half the image, and a change in log intensity.
REACH, LIGHT = 0.15, 0.3


def create_conv(in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    """Return a convolution whose padding preserves the size at stride 1, for an odd `kernel`."""
    return nn.Conv2d(in_channels, out_channels, kernel, stride, (kernel - 1) // 2)


def activate(x: Tensor) -> Tensor:
    """Apply a leaky ReLU with slope 0.2."""
    return F.leaky_relu(x, 0.2)


class ResidualBlock(nn.Module):
    """A pre-activation residual block. With `style_size`, a style scales and shifts its hidden features."""

    def __init__(self, channels: int, style_size: int = 0) -> None:
        super().__init__()
        self.first, self.second = create_conv(channels, channels), create_conv(channels, channels)
        self.modulation = nn.Linear(style_size, 2 * channels) if style_size else None

    def forward(self, x: Tensor, style: Tensor | None = None) -> Tensor:
        hidden = self.first(activate(x))
        if self.modulation:
            gain, shift = self.modulation(style)[:, :, None, None].chunk(2, dim=1)
            hidden = torch.addcmul(shift, hidden, 1 + gain)
        return x + self.second(activate(hidden))


class UpsampleBlock(nn.Module):
    """Doubles the resolution. Up to 16 pixels, it learns a bias per position, since faces are not stationary."""

    def __init__(self, in_channels: int, out_channels: int, side: int, style_size: int) -> None:
        super().__init__()
        self.spread = create_conv(in_channels, 4 * out_channels, 1)
        self.bias = nn.Parameter(torch.zeros(1, out_channels, *[side if side <= 16 else 1] * 2))
        self.noise_strength = nn.Parameter(0.02 * torch.randn(1, out_channels, 1, 1))
        self.residual = ResidualBlock(out_channels, style_size)

    def forward(self, x: Tensor, style: Tensor, noise: Tensor) -> Tensor:
        x = F.pixel_shuffle(self.spread(x), 2) + self.bias
        return self.residual(torch.addcmul(x, self.noise_strength, noise), style)


class Textures(NamedTuple):
    """The layers in the canonical pose: `head` and `background` (N, C, S, S), and `opacity` (N, 1, S, S)."""

    head: Tensor
    # Before the sigmoid.
    opacity: Tensor
    background: Tensor


class TextureDecoder(nn.Module):
    """Decodes the textures in the canonical pose. Their side is the resolution, rounded up to a power of two."""

    def __init__(self, shape: DeformerShape, colours: int) -> None:
        super().__init__()
        self.colours, width, code_size = colours, shape.width, shape.identity_size + shape.latent_size
        self.sides = sides = [FIRST_SIDE << level for level in range((shape.resolution - 1).bit_length() - 3)]
        channels = [2 * width, *(8 * max(1, round(width * 0.6**level / 8)) for level in range(len(sides)))]
        self.style = nn.Linear(code_size, 4 * width)
        self.start = nn.Linear(4 * width + code_size, 16 * channels[0])
        self.blocks = nn.ModuleList(map(UpsampleBlock, channels, channels[1:], sides, [4 * width] * len(sides)))
        self.extra = ResidualBlock(channels[1], 4 * width)
        self.out = create_conv(channels[-1], 4 * (2 * colours + 1))

    def forward(self, codes: Tensor, noise: Sequence[Tensor]) -> Textures:
        style = F.silu(self.style(codes))
        x = self.start(torch.cat([style, codes], dim=1)).view(len(codes), 4, 4, -1).permute(0, 3, 1, 2)
        for level, (block, block_noise) in enumerate(zip(self.blocks, noise, strict=True)):
            x = block(x, style, block_noise)
            x = x if level else self.extra(x, style)
        textures = F.pixel_shuffle(self.out(activate(x)), 2).float()
        return Textures(*textures.split([self.colours, 1, self.colours], dim=1))


def _create_identity_grid(side: int) -> Tensor:
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, side, side], align_corners=False)


class DeformerSynthesis(nn.Module):
    """Maps codes to images: decodes the textures, and applies smooth displacement and lighting fields."""

    smoothing: Tensor
    identity_grid: Tensor
    oval: Tensor

    def __init__(self, shape: DeformerShape, colours: int) -> None:
        super().__init__()
        self.painter = TextureDecoder(shape, colours)
        self.sides = self.painter.sides
        # The channels of the displacement and the lighting, for the head and then for the background.
        self.field_sizes = [2, colours, 2, colours]
        self.fields = nn.Linear(shape.identity_size + shape.latent_size, sum(self.field_sizes) * KNOTS**2)
        self.fields.weight.data *= 0.1
        self.fields.bias.data.zero_()
        distances = torch.linspace(0, KNOTS - 1, shape.resolution)[:, None] - torch.arange(KNOTS)
        self.register_buffer("smoothing", (-distances.square() / 1.2).softmax(dim=1), persistent=False)
        self.register_buffer("identity_grid", _create_identity_grid(shape.resolution)[0], persistent=False)
        # An opacity prior at the head's position in an aligned crop. Without it, either layer could learn the face.
        radius = (_create_identity_grid(2 * self.sides[-1])[0] / torch.tensor([0.72, 1.02])).norm(dim=2)
        self.register_buffer("oval", (12 * (1 - radius)).clamp(-4, 4), persistent=False)

    def create_zero_noise(self) -> list[Tensor]:
        """Return a zero noise map (S, S) for each block, for deterministic output."""
        return [self.oval.new_zeros(side, side) for side in self.sides]

    def _warp(self, layer: Tensor, flow: Tensor) -> Tensor:
        sources = self.identity_grid + REACH * flow.permute(0, 2, 3, 1)
        return F.grid_sample(layer, sources, padding_mode="reflection", align_corners=False)

    def draw(self, codes: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Return images (N, C, R, R) for `codes` (N, D). C is 1 for a grayscale model. Without `noise` it is random."""
        noise = noise or [torch.randn(len(codes), 1, side, side, device=codes.device) for side in self.sides]
        layers = self.painter(codes, noise)
        # bf16 is too coarse for sampling coordinates.
        with torch.autocast(codes.device.type, enabled=False):
            knots = self.fields(codes.float()).view(len(codes), -1, KNOTS, KNOTS)
            fields = self.smoothing @ knots @ self.smoothing.T
            head_flow, light, background_flow, background_light = fields.split(self.field_sizes, dim=1)
            head = self._warp(torch.cat([layers.head, 3 * layers.opacity + self.oval], dim=1), head_flow)
            relit = (head[:, :-1] + 1) * (LIGHT * light).exp() - 1
            background = self._warp(layers.background, 2 * background_flow) + 2 * LIGHT * background_light
            return background.lerp(relit, head[:, -1:].sigmoid())

    def forward(self, codes: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        return self.draw(codes, noise).expand(-1, 3, -1, -1)


class DeformerPrior(nn.Module):
    """Maps z and a class to a code. It is affine in both, so a mixture of classes is a valid identity."""

    classes: Tensor
    axes: Tensor

    def __init__(self, code_size: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("classes", torch.zeros(classes, code_size))
        self.register_buffer("axes", torch.eye(code_size))

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        # Latent edits can be smaller than the precision of bf16.
        with torch.autocast(z.device.type, enabled=False):
            return self.classes[label] + z @ self.axes


class Deformer(nn.Module):
    """The prior and the synthesis network. z has `code_size` entries: the identity perturbation, then the latent."""

    def __init__(self, sizes: DeformerShape, classes: Sequence[str], colours: int) -> None:
        super().__init__()
        self.sizes, self.classes, self.colours = sizes, list(classes), colours
        self.code_size = sizes.identity_size + sizes.latent_size
        self.mapping, self.synthesis = DeformerPrior(self.code_size, len(classes)), DeformerSynthesis(sizes, colours)

    def forward(self, z: Tensor, label: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Return RGB images (N, 3, R, R) for z (N, code_size) and int64 class indices (N,)."""
        return self.synthesis(self.mapping(z, label), noise)

    def save(self, path: Path, extra_identities: Sequence[str]) -> None:
        """Write the weights, with the names of all training identities, by which `synthfaces forget` finds the file."""
        sizes = self.sizes.model_dump(include=set(DeformerShape.model_fields))
        identities = {"classes": self.classes, "further_people": list(extra_identities)}
        write_weights(path, KIND, self.state_dict(), {"shape": sizes, "colours": self.colours, **identities})

    @classmethod
    def load(cls, path: Path) -> "Deformer":
        """Load the file that `save` wrote, on the CPU."""
        state, settings = read_weights(path, KIND)
        deformer = cls(DeformerShape(**settings["shape"]), settings["classes"], settings["colours"])
        deformer.load_state_dict(state)
        return deformer
