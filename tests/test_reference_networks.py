"""Compares the discriminator with the official one. test_loaders.py covers the networks loaded from checkpoints."""

import json

import torch

from support import assert_close, generate_reference_weights, load_tensors
from synthfaces.core.resampling import normalize_pixels
from synthfaces.methods.generators.stylegan.discriminator import StyleGanDiscriminator
from synthfaces.networks.shapes import StyleGanShape
from synthfaces.networks.stylegan import StyleGan2


def build_reference_stylegan(spec_path):
    """Build the generator or discriminator that a reference JSON file specifies."""
    config = json.loads(spec_path.read_text())["config"]
    channels = config.get("synthesis_kwargs", config)
    shape = StyleGanShape(
        resolution=config["img_resolution"],
        latent_size=config.get("z_dim", 512),
        style_size=config.get("w_dim", 512),
        mapping_layers=config["mapping_kwargs"].get("num_layers", 8),
        channel_base=channels["channel_base"],
        channel_max=channels["channel_max"],
    )
    class_count = config["c_dim"]
    network = StyleGan2(shape, ["c"] * class_count) if "z_dim" in config else StyleGanDiscriminator(shape, class_count)
    network.load_state_dict(
        {k: v for k, v in generate_reference_weights(spec_path).items() if "resample_filter" not in k}
    )
    return network


def assert_image_views_close(image, expected, name, stride):
    """Compare a strided view and two corners of `image` with the reference arrays of `name`."""
    assert_close(image[:, :, ::stride, ::stride], expected[f"{name}_strided"])
    assert_close(image[:, :, :16, :16], expected[f"{name}_top_left"])
    assert_close(image[:, :, -16:, -16:], expected[f"{name}_bottom_right"])


@torch.no_grad()
def test_discriminator_matches_reference(reference, device_runtime):
    discriminator = device_runtime.move_to_device(
        build_reference_stylegan(reference / "networks/stylegan2_ada_d128_conditional.json")
    )
    expected = load_tensors(reference / "networks/stylegan2_ada_d128_conditional.npz")
    images = normalize_pixels(expected["image"])
    assert_close(discriminator.mapping(None, expected["label"]), expected["label_embedding"])
    assert_close(discriminator.extract_features(images), expected["features"])
    assert_close(discriminator(images, expected["label"]), expected["logits"])
