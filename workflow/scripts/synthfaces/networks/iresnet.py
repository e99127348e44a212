"""The improved ResNet of ArcFace (Deng et al., 2019), with the state-dict keys of arcface_torch's checkpoints."""

import math
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from synthfaces.core.fusion import fusable
from synthfaces.core.weights import write_weights
from synthfaces.networks.shapes import STAGE_BLOCK_COUNTS, IResNetShape


class IResNetVariant(NamedTuple):
    """The differences of other projects' IResNets from that of arcface_torch.

    Attributes:
        middle_norm: Whether a block has a batch norm after its first convolution.
        squeeze_excite: Whether a block ends with squeeze-and-excitation.
        first_projection: Whether the first stage's shortcut is a projection. Otherwise it only subsamples.
        scaling: A factor and a shift for the input. The first convolution is zero-padded, so the shift cannot be
            folded into it.
    """

    middle_norm: bool = True
    squeeze_excite: bool = False
    first_projection: bool = True
    scaling: tuple[float, float] = (1.0, 0.0)


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    nn.init.normal_(conv.weight, std=0.1)
    return conv


def _fold_batch_norm(module: nn.Module, conv_name: str, norm_name: str) -> None:
    setattr(module, conv_name, fuse_conv_bn_eval(getattr(module, conv_name), getattr(module, norm_name)))
    setattr(module, norm_name, nn.Identity())


class StridedProjection(nn.Conv2d):
    """A 1x1 convolution with stride 2, as subsampling followed by stride 1.

    The backward pass of oneDNN's strided kernel corrupts memory when there are very few channels.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1, bias=False)
        nn.init.normal_(self.weight, std=0.1)

    def forward(self, x: Tensor) -> Tensor:
        # The gradient of a slice would lose the channels-last layout, and slow down every preceding batch norm.
        return super().forward(F.avg_pool2d(x, 1, 2))


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation (Hu et al., 2018) with a reduction ratio of 16."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = _create_conv(channels, channels // 16, 1), _create_conv(channels // 16, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(x.mean(dim=(2, 3), keepdim=True)).relu()).sigmoid()


class IResNetBlock(nn.Module):
    """The residual block BN-Conv-BN-PReLU-Conv-BN, with the stride in its second convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, variant: IResNetVariant) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = _create_conv(in_channels, out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels) if variant.middle_norm else nn.Identity()
        self.prelu = nn.PReLU(out_channels)
        self.conv2 = _create_conv(out_channels, out_channels, stride=stride)
        self.bn3 = nn.BatchNorm2d(out_channels)
        self.se = SqueezeExcite(out_channels) if variant.squeeze_excite else nn.Identity()
        self.downsample = nn.Sequential()
        if stride > 1 and (in_channels != out_channels or variant.first_projection):
            self.downsample.extend([StridedProjection(in_channels, out_channels), nn.BatchNorm2d(out_channels)])
        elif stride > 1:
            self.downsample.append(nn.MaxPool2d(1, stride))

    @fusable
    def forward(self, x: Tensor) -> Tensor:
        residual = self.prelu(self.bn2(self.conv1(self.bn1(x))))
        return self.se(self.bn3(self.conv2(residual))) + self.downsample(x)


class IResNet(nn.Module):
    """Maps RGB in [-1, 1] of shape (N, 3, input_size, input_size) to unnormalised embeddings (N, embedding_size)."""

    def __init__(self, shape: IResNetShape, variant: IResNetVariant | None = None) -> None:
        super().__init__()
        variant = variant or IResNetVariant()
        self.shape, self.scaling = shape, variant.scaling
        self.conv1 = _create_conv(3, shape.width)
        self.bn1 = nn.BatchNorm2d(shape.width)
        self.prelu = nn.PReLU(shape.width)
        self.stages = []
        channels = shape.width
        for stage, block_count in enumerate(STAGE_BLOCK_COUNTS[shape.depth]):
            in_channels, channels = channels, shape.width << stage
            # The order of construction determines the initial weights at a given seed.
            later_blocks = [IResNetBlock(channels, channels, 1, variant) for _ in range(block_count - 1)]
            self.stages.append(nn.Sequential(IResNetBlock(in_channels, channels, 2, variant), *later_blocks))
            self.add_module(f"layer{stage + 1}", self.stages[-1])
        self.bn2 = nn.BatchNorm2d(channels)
        self.dropout = nn.Dropout(shape.dropout)
        self.fc = nn.Linear(channels * math.ceil(shape.input_size / 16) ** 2, shape.embedding_size)
        self.features = nn.BatchNorm1d(shape.embedding_size)
        self.features.weight.requires_grad_(False)

    @fusable
    def _forward_stem(self, x: Tensor) -> Tensor:
        return self.prelu(self.bn1(self.conv1(x)))

    def forward_stages(self, x: Tensor) -> list[Tensor]:
        """Return the feature maps of the four stages, at strides 2, 4, 8 and 16."""
        if self.scaling != (1, 0):
            x = x * self.scaling[0] + self.scaling[1]
        outputs = [self.stages[0](self._forward_stem(x))]
        for stage in self.stages[1:]:
            outputs.append(stage(outputs[-1]))
        return outputs

    def forward_features(self, x: Tensor) -> Tensor:
        """Return the flattened features before dropout, of shape (N, fc.in_features)."""
        return self.bn2(self.forward_stages(x)[-1]).flatten(1)

    def forward_head(self, x: Tensor) -> Tensor:
        """Map flattened features to float32 embeddings, without dropout."""
        return self.features(self.fc(x).float())

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.dropout(self.forward_features(x)))

    def save(self, path: Path) -> None:
        """Write the state dict and the shape to a safetensors file."""
        shape = self.shape.model_dump(include=set(IResNetShape.model_fields))
        write_weights(path, "recognizer", self.state_dict(), {"shape": shape})

    def fold_batch_norms(self) -> None:
        """Switch to eval mode, and fuse each convolution with the batch norm after it. For inference only."""
        self.eval()
        _fold_batch_norm(self, "conv1", "bn1")
        for block in [module for module in self.modules() if isinstance(module, IResNetBlock)]:
            if isinstance(block.bn2, nn.BatchNorm2d):
                _fold_batch_norm(block, "conv1", "bn2")
            _fold_batch_norm(block, "conv2", "bn3")
            if len(block.downsample) == 2:
                _fold_batch_norm(block.downsample, "0", "1")
