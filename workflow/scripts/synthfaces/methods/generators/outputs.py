"""Outputs of a generator's training besides its checkpoints: preview images and grayscale weights."""

from copy import deepcopy
from pathlib import Path

import torch
from PIL import Image

from synthfaces.core.resampling import quantize_images
from synthfaces.methods.generators.decoder.network import Decoder
from synthfaces.methods.generators.deformer.network import Deformer
from synthfaces.networks.stylegan import StyleGan2

PREVIEW_ROWS, PREVIEW_COLUMNS = 6, 10


@torch.no_grad()
def convert_to_grayscale[Network: (StyleGan2, Decoder)](network: Network) -> Network:
    """Return a copy of `network` that outputs the mean of its RGB channels in each channel."""
    grayscale = deepcopy(network)
    rgb_tensors = [tensor for block in grayscale.synthesis.blocks for tensor in (block.torgb.weight, block.torgb.bias)]
    if isinstance(grayscale, Decoder):
        rgb_tensors.append(grayscale.synthesis.grain.unflatten(1, (3, -1)).transpose(0, 1))
    for tensor in rgb_tensors:
        tensor.copy_(tensor.mean(dim=0, keepdim=True))
    return grayscale


@torch.no_grad()
def save_preview(generator: StyleGan2 | Decoder | Deformer, path: Path) -> None:
    """Write a grid of samples to `path`, with one row per class and one column per latent."""
    device = next(generator.parameters()).device
    if isinstance(generator, Deformer):
        z_size, noise = generator.code_size, generator.synthesis.create_zero_noise()
    else:
        z_size, noise = generator.shape.latent_size, generator.synthesis.get_constant_noise()
    # A separate random generator leaves the training's random state unchanged.
    z = torch.randn(PREVIEW_COLUMNS, z_size, generator=torch.Generator().manual_seed(0)).to(device)
    rows = [
        torch.cat(list(quantize_images(generator(z, torch.full([len(z)], label, device=device), noise))), dim=1)
        for label in range(min(PREVIEW_ROWS, len(generator.classes)))
    ]
    Image.fromarray(torch.cat(rows).cpu().numpy()).save(path, quality=92)
