"""Images and networks for the benchmarks, created without a download. The networks have the papers' sizes."""

import io
from dataclasses import replace
from functools import cache, cached_property
from itertools import cycle, islice
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
from PIL import Image

from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.io.builtin_data import read_orl_image
from synthfaces.methods.generators.stylegan import WarmStartSettings
from synthfaces.methods.generators.stylegan.warm_start import train_warm_start
from synthfaces.networks.iresnet import IResNet, IResNetBlock
from synthfaces.networks.shapes import IResNetShape, StyleGanShape
from synthfaces.networks.stylegan import StyleGan2
from synthfaces.training.loop import TrainingDirectories
from synthfaces.training.monitor import LiveView

CASIA_IDENTITIES = 10_572
TINY_GENERATOR = StyleGanShape(resolution=32, latent_size=8, style_size=32, channel_max=16, mapping_layers=2)


def encode_jpeg(image: Image.Image) -> bytes:
    """Encode `image` as a JPEG of quality 95."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def load_orl_image(subject: int, number: int) -> Image.Image:
    """Load image `number` (1 to 10) of ORL's `subject` (1 to 40) as RGB."""
    return Image.open(io.BytesIO(read_orl_image(subject, number))).convert("RGB")


def _widen_generator(narrow: StyleGan2, shape: StyleGanShape) -> StyleGan2:
    """Pad `narrow` to `shape` with zero channels, which keeps its output and costs as much as a full-size network."""
    wide = StyleGan2(shape, narrow.classes)
    state = wide.state_dict()
    for key, value in narrow.state_dict().items():
        gain = (state[key].shape[1] / value.shape[1]) ** 0.5 if key.endswith("torgb.weight") else 1
        state[key].zero_()[tuple(slice(length) for length in value.shape)] = value * gain
    return wide


class Fixtures:
    """Creates the inputs of the benchmarks on demand.

    Args:
        directory: The directory for all files. The caller deletes it.
        runtime: The runtime under test.
        tiny: Use tiny networks instead of the papers' sizes.
        image_directory: A directory of .jpg files to align instead of generated scenes.
    """

    def __init__(
        self, directory: Path, runtime: Runtime, tiny: bool = False, image_directory: Path | None = None
    ) -> None:
        self.directory, self.runtime, self.tiny, self.image_directory = directory, runtime, tiny, image_directory
        self.reference_runtime = replace(runtime.with_fp32(), devices=(torch.device("cpu"),))
        self.generator_shape = TINY_GENERATOR if tiny else StyleGanShape()
        self.class_count = 10 if tiny else CASIA_IDENTITIES
        self.get_recognizer_weights = cache(self._create_recognizer_weights)

    def create_directory(self) -> Path:
        """Create an empty directory."""
        return Path(mkdtemp(dir=self.directory))

    def create_training_directories(self) -> TrainingDirectories:
        """Create the directories of one training, whose live view plots nothing."""
        directory = self.create_directory()
        return TrainingDirectories(LiveView(directory, lambda *_: None), directory)

    def get_recognizer_shape(self, depth: int = 50) -> IResNetShape:
        """Return the shape of an IResNet of `depth`, or the tiny shape."""
        return IResNetShape(depth=18, width=4) if self.tiny else IResNetShape.model_validate({"depth": depth})

    @cached_property
    def orl_images(self) -> list[Image.Image]:
        """Ten images of each of ten ORL identities."""
        return [load_orl_image(subject, number) for subject in range(11, 21) for number in range(1, 11)]

    def create_unaligned_images(self, count: int) -> list[bytes]:
        """Return `count` JPEGs: from `image_directory`, or ORL's faces on a random background of LFW's size."""
        if self.image_directory:
            paths = sorted(self.image_directory.rglob("*.jpg"))
            return [path.read_bytes() for path in islice(cycle(paths[:: max(1, len(paths) // count)]), count)]
        rng, scenes = np.random.default_rng(0), []
        for face in islice(cycle(self.orl_images), count):
            scene = Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).resize((250, 250))
            scene.paste(face.resize((120, 146)), (65, 45))
            scenes.append(encode_jpeg(scene))
        return scenes

    def _write_faceset(self, crops: list[Image.Image], row_count: int) -> FaceSet:
        """Write `row_count` rows that cycle through 100 `crops`. They are JPEGs, as in published training packs."""
        encoded = list(map(encode_jpeg, crops))
        rows = (
            {"image": encoded[row % 100], "identity": str(row % 100 // 10), "name": str(row)}
            for row in range(row_count)
        )
        write_faceset(directory := self.create_directory(), rows, 112)
        return FaceSet(directory)

    def create_faceset(self, row_count: int) -> FaceSet:
        """Create up to ten identities of smooth noise, for stages whose cost does not depend on the image content."""
        rng = np.random.default_rng(0)
        noise = rng.integers(160, size=(10, 1, 12, 12, 3)) + rng.integers(96, size=(10, 10, 12, 12, 3))
        crops = [Image.fromarray(pixels).resize((112, 112)) for pixels in np.concatenate(noise).astype(np.uint8)]
        return self._write_faceset(crops, row_count)

    def create_crops(self, count: int) -> np.ndarray:
        """Return the images of `create_faceset` as uint8 of shape (count, 112, 112, 3)."""
        return np.concatenate(list(self.create_faceset(count).crops(1)))

    def create_batch(self, count: int) -> torch.Tensor:
        """Return the images of `create_faceset` as channels-last float32 (count, 3, 112, 112) in [-1, 1]."""
        return normalize_pixels(torch.from_numpy(self.create_crops(count)))

    def _create_recognizer_weights(self, depth: int = 50) -> Path:
        """Save a random IResNet, scaled so that its embeddings vary smoothly with the image, like a trained one's."""
        torch.manual_seed(depth)
        network = IResNet(self.get_recognizer_shape(depth))
        for module in network.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = 1.0
            if isinstance(module, IResNetBlock):
                module.bn3.weight.data.fill_(0.2)
        with torch.no_grad():
            network(normalize_pixels(torch.from_numpy(self.create_crops(80)[::10].copy())))
        network.save(path := self.directory / f"r{depth}.safetensors")
        return path

    @cached_property
    def generator_weights(self) -> Path:
        """A StyleGAN2 that is trained to generate faces, because the detector's cost depends on the image content."""
        shape = self.generator_shape.model_copy(update={"mapping_rate": 0.1})
        narrow_shape = shape.model_copy(update={"channel_base": 512, "channel_max": 16})
        crops = [image.resize((112, 112), box=(0, 14, 92, 106)) for image in self.orl_images]
        faceset = self._write_faceset(crops, len(crops))
        settings = WarmStartSettings(epochs=1 if self.tiny else 20, batch_size=8)
        path = self.directory / "generator.safetensors"
        train_warm_start(faceset, narrow_shape, settings, 0, self.runtime, self.create_training_directories(), path)
        _widen_generator(StyleGan2.load(path), shape).save(path)
        return path
