"""dlib's face ResNet (King, 2017) in torch, so that it runs in batches and needs no compiled extension."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHIP_SIZE = 150
# The bounds of dlib's aligned chip, in the pixel coordinates of a 112 px ArcFace crop.
CHIP_LEFT, CHIP_TOP, CHIP_RIGHT, CHIP_BOTTOM = 6.99, 21.75, 104.47, 119.07
MEAN_RGB = (122.782, 117.001, 104.298)
# The channels and the block count of each stage. All stages but the first start with a downsampling block.
STAGES = ((32, 3), (64, 4), (128, 3), (256, 3), (256, 1))


def _load_conv(
    parameters: Iterator[Tensor], in_channels: int, out_channels: int, kernel_size: int, stride: int
) -> nn.Conv2d:
    """Consume a convolution and its affine layer from `parameters`, and fuse them. dlib pads only at stride 1."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=int(stride == 1))
    filters, bias = next(parameters).split([conv.weight.numel(), out_channels])
    gamma, beta = next(parameters).split(out_channels)
    weight = filters.view_as(conv.weight) * gamma.view(-1, 1, 1, 1)
    conv.load_state_dict({"weight": weight, "bias": bias * gamma + beta})
    return conv


def _pad_to(x: Tensor, channels: int, size: int) -> Tensor:
    return F.pad(x, [0, size - x.shape[3], 0, size - x.shape[2], 0, channels - x.shape[1]])


class DlibResidualBlock(nn.Module):
    """Two 3x3 convolutions with a parameter-free shortcut."""

    def __init__(self, parameters: Iterator[Tensor], in_channels: int, out_channels: int, downsample: bool) -> None:
        super().__init__()
        self.first = _load_conv(parameters, in_channels, out_channels, 3, 2 if downsample else 1)
        self.second = _load_conv(parameters, out_channels, out_channels, 3, 1)
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        residual = self.second(self.first(x).relu_())
        if self.downsample:
            # dlib adds tensors of unequal shapes as if both were padded with zeros.
            x = F.avg_pool2d(x, 2)
            channels, size = residual.shape[1], max(x.shape[2], residual.shape[2])
            x, residual = _pad_to(x, channels, size), _pad_to(residual, channels, size)
        return residual.add_(x).relu_()


class DlibResNet(nn.Module):
    """dlib's ResNet, with a resampling step from ArcFace's alignment to dlib's.

    Args:
        parameters: The flat float32 parameters of each layer, in the order of dlib's model file.
    """

    grid: Tensor
    mean: Tensor
    projection: Tensor

    def __init__(self, parameters: Iterator[np.ndarray]) -> None:
        super().__init__()
        tensors = (torch.tensor(values) for values in parameters)
        self.stem = _load_conv(tensors, 3, 32, 7, 2)
        self.blocks, in_channels = nn.Sequential(), 32
        for stage, (channels, block_count) in enumerate(STAGES):
            for index in range(block_count):
                self.blocks.append(DlibResidualBlock(tensors, in_channels, channels, stage > 0 and index == 0))
                in_channels = channels
        self.register_buffer("projection", next(tensors).view(256, 128))
        self.register_buffer("mean", torch.tensor(MEAN_RGB).view(3, 1, 1))
        xs = torch.linspace(CHIP_LEFT, CHIP_RIGHT, CHIP_SIZE)
        ys = torch.linspace(CHIP_TOP, CHIP_BOTTOM, CHIP_SIZE)
        positions = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
        self.register_buffer("grid", (positions + 0.5) / 56 - 1)

    def forward(self, crops: Tensor) -> Tensor:
        """Return embeddings (N, 128) for ArcFace `crops` (N, 3, H, W) of any size, as RGB in [-1, 1]."""
        normalized = ((crops + 1) * 127.5 - self.mean) / 256
        grid = self.grid.expand(len(crops), -1, -1, -1)
        return self.embed_chips(F.grid_sample(normalized, grid, padding_mode="border", align_corners=False))

    def embed_chips(self, chips: Tensor) -> Tensor:
        """Return float32 embeddings (N, 128) for `chips` (N, 3, 150, 150) in dlib's alignment and normalisation."""
        x = self.stem(chips.contiguous(memory_format=torch.channels_last))
        x = self.blocks(F.max_pool2d(x, 3, 2).relu_())
        # Non-mated embeddings have a cosine of 0.84, so their differences need full precision.
        with torch.autocast(x.device.type, enabled=False):
            return x.float().mean(dim=(2, 3)) @ self.projection
