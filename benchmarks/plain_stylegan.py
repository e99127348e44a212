"""StyleGAN2's forward passes, implemented directly from the paper as a baseline, on the library's weights.

Tensors are channels-first, labels are one-hot, each image has its own modulated weights, and every bias, activation,
gain and clamp is a separate operation. On a GPU the four highest resolutions run in fp16, as in StyleGAN2-ADA.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from synthfaces.methods.generators.stylegan.discriminator import StyleGanDiscriminator, append_minibatch_std
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.networks.stylegan_layers import EqualizedConv2d, MappingNetwork, StyledConv, activate

FILTER_TAPS = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8


def _cast_for_resolution(x: Tensor, resolution: int, max_resolution: int) -> Tensor:
    return x.half() if x.is_cuda and resolution >= max(8, max_resolution // 8) else x.float()


@cache
def _get_filter_kernel(gain: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Cached, because copying the kernel to a GPU in each layer would synchronize."""
    return (torch.outer(FILTER_TAPS, FILTER_TAPS) * gain).to(device, dtype)


def _apply_low_pass(x: Tensor, pad_before: int, pad_after: int, gain: float = 1.0) -> Tensor:
    kernel = _get_filter_kernel(gain, x.device, x.dtype).repeat(x.shape[1], 1, 1, 1)
    return F.conv2d(F.pad(x, [pad_before, pad_after, pad_before, pad_after]), kernel, groups=x.shape[1])


def run_mapping(mapping: MappingNetwork, z: Tensor | None, labels: Tensor) -> Tensor:
    """Map `z` (N, latent_size) and int64 `labels` (N,) to w (N, style_size). The discriminator passes no `z`."""
    assert mapping.embed is not None
    condition = mapping.embed(F.one_hot(labels, mapping.embed.weight.shape[1]))
    x = torch.cat([F.normalize(part) * part.shape[1] ** 0.5 for part in (z, condition) if part is not None], dim=1)
    for layer in mapping.layers:
        x = activate(layer(x))
    return x


def _run_styled_conv(layer: StyledConv, x: Tensor, w: Tensor, noise: Tensor) -> Tensor:
    weight: Tensor = layer.weight
    style = layer.affine(w)
    if x.dtype == torch.float16:
        # Both divisions keep the sums within fp16's range, and demodulation cancels them.
        style, weight = style / style.abs().amax(dim=1, keepdim=True), weight / weight[0].numel() ** 0.5
    modulated_weight = weight * style[:, None, :, None, None]
    demodulation = (modulated_weight.square().sum(dim=(2, 3, 4)) + 1e-8).rsqrt()[:, :, None, None]
    x, weight = x * style[:, :, None, None].to(x.dtype), weight.to(x.dtype)
    if layer.blur is None:
        x = F.conv2d(x, weight, padding=1)
    else:
        x = _apply_low_pass(F.conv_transpose2d(x, weight.transpose(0, 1), stride=2), 1, 1, 4)
    x = torch.addcmul((noise * layer.noise_strength).to(x.dtype), x, demodulation.to(x.dtype))
    return activate(x + layer.bias[:, None, None].to(x.dtype)).clamp(-256, 256)


def run_synthesis(generator: StyleGan2, styles: Tensor, noise: list[Tensor] | None = None) -> Tensor:
    """Return float32 images (N, 3, H, W) for `styles` (N, style_count, style_size). `noise` is random by default."""
    blocks, layer_index, image = generator.synthesis.blocks, 0, None
    noise = noise or [
        torch.randn(len(styles), 1, *constant.shape, device=constant.device)
        for constant in generator.synthesis.get_constant_noise()
    ]
    x = blocks[0].const.repeat(len(styles), 1, 1, 1)
    for block in blocks:
        x = _cast_for_resolution(x, len(block.conv1.noise_const), generator.shape.resolution)
        for conv in block.convs:
            x = _run_styled_conv(conv, x, styles[:, layer_index], noise[layer_index])
            layer_index += 1
        style = block.torgb.affine(styles[:, layer_index]) / math.sqrt(x.shape[1])
        style, weight, bias = (tensor.to(x.dtype) for tensor in (style, block.torgb.weight, block.torgb.bias))
        rgb = F.conv2d(x * style[:, :, None, None], weight, bias).clamp(-256, 256).float()
        if image is not None:
            upsampled = torch.zeros_like(rgb)
            upsampled[:, :, ::2, ::2] = image
            rgb = rgb + _apply_low_pass(upsampled, 2, 1, 4)
        image = rgb
    assert image is not None
    return image


def _run_conv(layer: EqualizedConv2d, x: Tensor) -> Tensor:
    radius, weight = layer.weight.shape[2] // 2, (layer.weight * (layer.scale / layer.gain)).to(x.dtype)
    if layer.blur is None:
        x = F.conv2d(x, weight, padding=radius)
    elif radius:
        x = F.conv2d(_apply_low_pass(x, 2, 2), weight, stride=2)
    else:
        x = F.conv2d(_apply_low_pass(x, 1, 1)[:, :, ::2, ::2], weight)
    if layer.bias is None:
        return x * layer.gain
    return (F.leaky_relu(x + layer.bias[:, None, None].to(x.dtype), 0.2) * layer.gain).clamp(-256, 256)


def run_discriminator(discriminator: StyleGanDiscriminator, images: Tensor, labels: Tensor) -> Tensor:
    """Return the logits (N,) of `images` (N, 3, H, W), conditioned on int64 `labels` (N,)."""
    x = images
    for block in discriminator.blocks:
        x = _cast_for_resolution(x, x.shape[2], images.shape[2])
        x = _run_conv(block.fromrgb, x) if isinstance(block.fromrgb, EqualizedConv2d) else x
        x = _run_conv(block.skip, x) + _run_conv(block.conv1, _run_conv(block.conv0, x))
    x = _run_conv(discriminator.b4.conv, append_minibatch_std(x.float(), discriminator.group, 1))
    features = discriminator.b4.out(activate(discriminator.b4.fc(x.flatten(1))))
    return (features * run_mapping(discriminator.mapping, None, labels)).sum(dim=1) / math.sqrt(features.shape[1])
