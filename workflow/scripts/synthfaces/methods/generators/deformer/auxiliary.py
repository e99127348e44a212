"""The networks and losses that only the deformer's training uses. Attribute names are keys in its checkpoints."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from synthfaces.core.resampling import interpolate_images
from synthfaces.methods.generators.deformer import DeformerShape
from synthfaces.methods.generators.deformer.network import ResidualBlock, activate, create_conv
from synthfaces.networks.iresnet import IResNet

ENCODER_INPUT_SIZE = 64
THUMBNAIL_SIZE = 16
# Maximum change per step of the logarithm of the KL weight.
KL_CONTROL_GAIN = 0.02


class LatentEncoder(nn.Module):
    """The encoder of a conditional VAE, for images with `channel_count` channels.

    The generator receives the identity code at no KL cost, so the latent encodes pose, illumination and expression.
    """

    kl_weight: Tensor

    def __init__(self, shape: DeformerShape, channel_count: int) -> None:
        super().__init__()
        narrow, wide, hidden_size = shape.width // 2, 3 * shape.width // 4, 4 * shape.width
        self.first, self.second = nn.Conv2d(channel_count, narrow, 6, 4, 1), create_conv(narrow, wide, 3, 2)
        self.patches, self.residual = nn.Conv2d(channel_count, wide, 8, 8), ResidualBlock(wide)
        self.last = create_conv(wide, wide, 3, 2)
        self.hidden = nn.Linear(16 * wide + channel_count * THUMBNAIL_SIZE**2 + shape.identity_size, hidden_size)
        self.out = nn.Linear(hidden_size, 2 * shape.latent_size)
        # Illumination is mostly linear in a thumbnail, so this shortcut encodes it from the first step.
        self.shortcut = nn.Linear(channel_count * THUMBNAIL_SIZE**2, shape.latent_size)
        self.register_buffer("kl_weight", torch.tensor(5e-4))

    def forward(self, images: Tensor, identity_codes: Tensor) -> tuple[Tensor, Tensor]:
        """Sample from the posterior.

        Args:
            images: Float images (N, channel_count, H, W) in [-1, 1].
            identity_codes: Their identity codes (N, identity_size).

        Returns:
            Latents (N, latent_size), and the mean KL divergence from the standard normal in nats.
        """
        images = interpolate_images(images, ENCODER_INPUT_SIZE)
        thumbnails = F.avg_pool2d(images, ENCODER_INPUT_SIZE // THUMBNAIL_SIZE).flatten(1)
        x = self.residual(self.second(activate(self.first(images))) + self.patches(images))
        x = torch.cat([activate(self.last(x)).flatten(1).float(), thumbnails, identity_codes], dim=1)
        mean, log_variance = self.out(activate(self.hidden(x))).float().chunk(2, dim=1)
        # A low initial variance prevents posterior collapse.
        mean, log_variance = mean + self.shortcut(thumbnails), log_variance - 3
        kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(dim=1).mean() / 2
        return mean + (log_variance / 2).exp() * torch.randn_like(mean), kl_divergence

    @torch.no_grad()
    def update_kl_weight(self, kl_divergence: Tensor, target: float) -> None:
        """Adjust the weight so that the KL divergence approaches `target`, for any data and other losses."""
        self.kl_weight.mul_((KL_CONTROL_GAIN * (kl_divergence / target - 1).clamp(max=1)).exp()).clamp_(1e-6, 1)


class MultiScaleDiscriminator(nn.Module):
    """Scores patches of two sizes and the whole image. StyleGAN2's would cost several times the generator."""

    def __init__(self, shape: DeformerShape, channel_count: int) -> None:
        super().__init__()
        base_width, layer_count = 3 * shape.width // 8, max(4, (shape.resolution - 1).bit_length() - 2)
        channels = [channel_count, *(base_width << min(level, 2) for level in range(layer_count))]
        kernel_sizes, output_size = [4, 4, 4, *[3] * (layer_count - 3)], shape.resolution // 8
        for _ in kernel_sizes[3:]:
            output_size = (output_size + 1) // 2
        convs = list(map(create_conv, channels, channels[1:], kernel_sizes, [2] * layer_count))
        self.convs = nn.ModuleList(convs)
        self.bias = nn.Parameter(torch.zeros(1, channels[2], *[shape.resolution // 4] * 2))
        self.of_patches = nn.ModuleList([create_conv(channels[2], 1, 1), create_conv(channels[3], 1, 1)])
        self.of_whole = nn.Linear(channels[-1] * output_size**2, 1)
        # The default initialization attenuates the signal at each layer, and lets brightness dominate texture.
        first_weight, *other_weights = (layer.weight.data for layer in convs)
        first_weight.sub_(0.8 * first_weight.mean(dim=(2, 3), keepdim=True)).mul_(6)
        torch._foreach_mul_(other_weights, 2.4)

    def forward(self, x: Tensor) -> list[Tensor]:
        """Return float32 logits (N, positions) at each of three scales, for images (N, channel_count, H, W)."""
        features = []
        for level, layer in enumerate(self.convs):
            features.append(x := activate(layer(x) + self.bias if level == 1 else layer(x)))
        patch_logits = [head(x).flatten(1).float() for head, x in zip(self.of_patches, features[1:3], strict=True)]
        return [*patch_logits, self.of_whole(x.flatten(1)).float()]


def compute_logistic_loss(logits: Sequence[Tensor], is_real: bool) -> Tensor:
    """Return the binary cross-entropy against the target `is_real`, averaged over positions and then scales."""
    return torch.stack([F.softplus(-scale if is_real else scale).mean() for scale in logits]).mean()


def extract_features(images: Tensor, recognizer: IResNet) -> list[Tensor]:
    """Return each stage's output and then the embeddings, for `images` (N, 3, H, W) of the recognizer's size."""
    stages = recognizer.forward_stages(images)
    return [*stages, recognizer.forward_head(recognizer.bn2(stages[-1]).flatten(1))]


def compute_perceptual_loss(fake_features: Sequence[Tensor], real_features: Sequence[Tensor]) -> Tensor:
    """Return the mean over layers of the squared error, divided by the real features' variance over the batch."""
    errors = [
        (fake - real).float().square().mean() / (real.float().var(dim=0).mean() + 1e-6)
        for fake, real in zip(fake_features, real_features, strict=True)
    ]
    return torch.stack(errors).mean()
