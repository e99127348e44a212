"""Decodes and encodes images. In memory an image is RGB with 8 bits per channel."""

import io
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np
from PIL import Image, ImageFile, ImageOps

from synthfaces.core.errors import UnusableImageError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM", "TIFF", "GIF", "AVIF")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
MAX_PIXELS = 150_000_000

# The candidates for the white level of a deep image: 1.0 for floats, then 8 to 32 bits.
WHITE_LEVELS = (1.0, *(2.0**bits - 1 for bits in (8, 10, 12, 14, 16, 32)))
# Resampling can leave float pixels above their white level by up to this factor.
FLOAT_OVERSHOOT = 1.25

MAX_HIDDEN_IMAGES = 32
JPEG_SIGNATURE = b"\xff\xd8"
TIFF_SIGNATURES = b"II", b"MM"
# The start of an embedded JPEG or PNG stream: EXIF and Photoshop thumbnails, MPO frames and appended files.
STREAM_SIGNATURES = re.compile(rb"\xff\xd8\xff[\xc0\xc4\xdb\xe0-\xef\xfe]"), re.compile(rb"\x89PNG\r\n\x1a\n")
# Transparent pixels count as a hidden image from this count and this standard deviation in grey levels.
MIN_HIDDEN_PIXELS = 400
MIN_HIDDEN_CONTRAST = 4

# `open_image` enforces MAX_PIXELS. Pillow's own limit is lower, and only warns.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def _convert_to_8_bit(values: np.ndarray) -> Image.Image:
    """Scale by the lowest of WHITE_LEVELS that covers the maximum, since files do not store the sensor's bit depth."""
    tolerance = FLOAT_OVERSHOOT if values.dtype == np.float32 else 1
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    white_level = next((level for level in WHITE_LEVELS if values.max() <= tolerance * level), WHITE_LEVELS[-1])
    if white_level == 1 and values.min() < 1 - FLOAT_OVERSHOOT:
        values = (values + 1) / 2
    return Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8))


def _read_low_bytes(file: ImageFile.ImageFile) -> np.ndarray:
    """Decode 16-bit colour with the opposite byte order, so that Pillow keeps the low bytes and not the high ones."""
    opposite_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swap_byte_order(arguments: object) -> str | tuple[object, ...]:
        if isinstance(arguments, tuple):
            return swap_byte_order(arguments[0]), *arguments[1:]
        raw_mode = str(arguments)
        return raw_mode[:-1] + opposite_order.get(raw_mode[-1], raw_mode[-1])

    file.tile = [tile._replace(args=swap_byte_order(tile.args)) for tile in file.tile]
    return np.asarray(ImageOps.exif_transpose(file))


def _get_decoding_failure(data: bytes) -> str:
    if data[4:8] == b"ftyp" and data[8:12] in HEIC_BRANDS and b"avif" not in data[:64]:
        return "is HEIC, which is not read; convert it to JPEG or PNG"
    return "does not decode"


@contextmanager
def open_image(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Open an encoded image lazily.

    Raises:
        UnusableImageError: If it exceeds MAX_PIXELS, or fails to decode here or inside the `with` block.
    """
    try:
        file = Image.open(io.BytesIO(data), formats=FORMATS)
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield file
    except Image.DecompressionBombError as error:
        raise UnusableImageError(f"larger than {MAX_PIXELS // 10**6} megapixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise UnusableImageError(_get_decoding_failure(data)) from error


def read_dimensions(data: bytes) -> tuple[int, int]:
    """Return (width, height) from the header of an encoded image."""
    with open_image(data) as file:
        return file.size


def decode_image(data: bytes, frame: int = 0, ignore_alpha: bool = False) -> Image.Image:
    """Decode to 8-bit RGB, with the EXIF orientation applied and all metadata removed.

    Args:
        frame: The index of the frame or page.
        ignore_alpha: Keep the colours under transparent pixels, in place of compositing onto white.
    """
    with open_image(data) as file:
        if frame:
            file.seek(frame)
        is_16_bit_colour = not frame and file.mode == "RGB" and any(";16" in str(tile.args) for tile in file.tile)
        image: Image.Image = file
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode[0] in "IF":
            image = _convert_to_8_bit(np.asarray(image))
        elif is_16_bit_colour and (high_bytes := np.asarray(image)).max() < 64:
            with open_image(data) as reopened:
                image = _convert_to_8_bit(256.0 * high_bytes + _read_low_bytes(reopened))
        if image.has_transparency_data and ignore_alpha:
            image = image.convert("RGBA")
        elif image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        rgb = image.convert("RGB")
    # Metadata can name people and locations, and would otherwise be copied into a release.
    rgb.info = {}
    return rgb


def encode_png(image: Image.Image) -> bytes:
    """Encode losslessly, so that the stored pixels are the ones that were measured."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def resize_image(image: Image.Image, size: int) -> Image.Image:
    """Resize to `size` x `size` pixels with a Lanczos filter. An image of that size is returned as it is."""
    return image if image.size == (size, size) else image.resize((size, size), Image.Resampling.LANCZOS)


def _has_content_under_alpha(image: Image.Image) -> bool:
    if not image.has_transparency_data:
        return False
    pixels = np.asarray(image.convert("RGBA"))
    hidden = pixels[pixels[..., 3] < 128]
    return len(hidden) >= MIN_HIDDEN_PIXELS and bool(hidden[:, :3].std(axis=0).max() > MIN_HIDDEN_CONTRAST)


def _iter_hidden_frames(data: bytes) -> Iterator[Image.Image]:
    with open_image(data) as file:
        frame_count = getattr(file, "n_frames", 1)
        if frame_count > MAX_HIDDEN_IMAGES or frame_count * file.width * file.height > MAX_PIXELS:
            raise UnusableImageError(f"has {frame_count:,} frames, of which only the first was searched")
        for frame in range(frame_count):
            if frame:
                yield decode_image(data, frame)
                file.seek(frame)
            if _has_content_under_alpha(file):
                yield decode_image(data, frame, ignore_alpha=True)


def _iter_hidden_images(data: bytes) -> Iterator[Image.Image]:
    # A JPEG file has no transparency, and its further frames are embedded streams.
    if not data.startswith(JPEG_SIGNATURE):
        yield from _iter_hidden_frames(data)
    # A TIFF's strips can be JPEG streams themselves.
    for signature in () if data.startswith(TIFF_SIGNATURES) else STREAM_SIGNATURES:
        for match in islice(signature.finditer(data, 1), 4 * MAX_HIDDEN_IMAGES):
            # Compressed data can contain a signature by chance.
            with suppress(UnusableImageError):
                yield decode_image(data[match.start() :])


def extract_hidden_images(data: bytes) -> list[Image.Image]:
    """Return what `decode_image` leaves out: further frames, pixels under transparency and embedded images.

    Raises:
        UnusableImageError: If a frame does not decode, or there are more than MAX_HIDDEN_IMAGES.
    """
    images = list(islice(_iter_hidden_images(data), MAX_HIDDEN_IMAGES + 1))
    if len(images) > MAX_HIDDEN_IMAGES:
        raise UnusableImageError(f"holds more than {MAX_HIDDEN_IMAGES} further images, which were not searched")
    return images
