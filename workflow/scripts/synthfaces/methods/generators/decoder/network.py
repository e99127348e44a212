"""The decoder network: StyleGAN2 synthesis whose style is an identity code concatenated with a latent."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from synthfaces.core.weights import read_weights, write_weights
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2Synthesis

KIND = "decoder"
# The grain is a random linear combination of GRAIN_SIDE**2 components.
GRAIN_SIDE = 24


class DecoderMapping(nn.Module):
    """Maps latents and labels to styles. It is linear, so a mix of classes is a point in the recognizer's space."""

    identities: Tensor
    latent_mean: Tensor
    latent_axes: Tensor

    def __init__(self, shape: StyleGanShape, class_count: int) -> None:
        super().__init__()
        self.register_buffer("identities", torch.zeros(class_count, shape.style_size - shape.latent_size))
        self.register_buffer("latent_mean", torch.zeros(shape.latent_size))
        self.register_buffer("latent_axes", torch.eye(shape.latent_size))

    def forward(self, z: Tensor, label: Tensor) -> Tensor:
        """Return styles (N, style_size) for standard normal `z` (N, latent_size) and int64 `label` (N,)."""
        return torch.cat([self.identities[label], self.latent_mean + z @ self.latent_axes], dim=1)

    def truncate(self, w: Tensor, psi: float) -> Tensor:
        """Interpolate from the mean style (`psi=0`) to the styles `w` (`psi=1`)."""
        return torch.cat([self.identities.mean(dim=0), self.latent_mean]).lerp(w, psi)


class GrainySynthesis(StyleGan2Synthesis):
    """Synthesis plus noise with the covariance of the reconstruction errors.

    Without it, a recognizer that is trained on the samples overfits to their smoothness.
    """

    grain: Tensor

    def __init__(self, shape: StyleGanShape) -> None:
        super().__init__(shape)
        self.register_buffer("grain", torch.zeros(GRAIN_SIDE**2, 3 * shape.resolution**2))

    def get_constant_noise(self) -> list[Tensor]:
        return [*super().get_constant_noise(), self.grain.new_zeros(GRAIN_SIDE, GRAIN_SIDE)]

    def synthesize_without_grain(self, styles: Tensor) -> Tensor:
        """Return images (N, 3, H, W) without grain."""
        return super().forward(styles)

    def forward(self, styles: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        image = super().forward(styles, noise)
        coefficients = torch.randn(len(image), len(self.grain), device=image.device) if noise is None else noise[-1]
        return image + (coefficients.reshape(-1, len(self.grain)) @ self.grain).view(-1, *image.shape[1:])


class Decoder(nn.Module):
    """A stored decoder, with the sampling interface of StyleGAN2's generator."""

    def __init__(self, shape: StyleGanShape, classes: Sequence[str]) -> None:
        super().__init__()
        self.shape, self.classes = shape, list(classes)
        self.mapping, self.synthesis = DecoderMapping(shape, len(classes)), GrainySynthesis(shape)

    def forward(self, z: Tensor, label: Tensor, noise: Sequence[Tensor] | None = None) -> Tensor:
        """Return images (N, 3, H, W) in about [-1, 1] for `z` (N, latent_size) and int64 `label` (N,)."""
        return self.synthesis(self.mapping(z, label), noise)

    def save(self, path: Path) -> None:
        """Write the weights, the shape and the class names to `path`."""
        write_weights(path, KIND, self.state_dict(), {"shape": self.shape.model_dump(), "classes": self.classes})

    @classmethod
    def load(cls, path: Path) -> "Decoder":
        """Load a decoder that `save` wrote."""
        state, settings = read_weights(path, KIND)
        decoder = cls(StyleGanShape(**settings["shape"]), settings["classes"])
        decoder.load_state_dict(state)
        return decoder
