"""The architecture settings of the networks. This module does not import torch."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from synthfaces.core.settings import ImageSize, Settings

Resolution = Literal[16, 32, 64, 128, 256, 512, 1024]

# The number of blocks in each stage, by depth.
STAGE_BLOCK_COUNTS: dict[int, tuple[int, ...]] = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
}


class StyleGanShape(Settings):
    """The architecture of a StyleGAN generator and its discriminator."""

    resolution: Resolution = 128
    """Side length of the generated images, in pixels."""
    latent_size: PositiveInt = 512
    """Dimension of z."""
    style_size: PositiveInt = 512
    """Dimension of w and of the class embedding."""
    mapping_layers: PositiveInt = 8
    """Number of layers in the mapping network from z to w."""
    mapping_rate: PositiveFloat = 0.01
    """Learning-rate multiplier of the generator's mapping layers."""
    channel_base: PositiveInt = 16384
    """A block at resolution r has `channel_base / r` channels."""
    channel_max: PositiveInt = 512
    """Maximum number of channels in a block."""

    activation_clamp: PositiveFloat | None = 256
    """The generator's activations are clamped to this magnitude, as in StyleGAN2-ADA."""

    def get_channel_count(self, resolution: int) -> int:
        """Return the number of channels of the block at `resolution`."""
        return max(1, min(self.channel_base // resolution, self.channel_max))


class IResNetShape(Settings):
    """The architecture of an IResNet."""

    depth: Literal[18, 34, 50, 100] = 50
    """Number of layers of the IResNet."""
    width: PositiveInt = 64
    """Number of channels in the first stage. Each later stage doubles it."""
    input_size: ImageSize = 112
    """Side length to which the crops are resized, in pixels."""
    embedding_size: PositiveInt = 512
    """Dimension of an embedding."""
    dropout: float = Field(0.4, ge=0, lt=1)
    """Dropout rate before the embedding layer."""
