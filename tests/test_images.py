"""Decoding of image formats, bit depths and orientations."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from synthfaces.alignment.cropping import align_images
from synthfaces.core.errors import UnusableImageError
from synthfaces.core.images import decode_image, encode_png
from synthfaces.io.sources.files import SourceFile

RAMP = np.asarray(Image.linear_gradient("L"), int)


def encode_as(image, image_format, **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "L"), ("JPEG", "CMYK"), ("PNG", "P"), ("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGB"), ("BMP", "P"),
     ("AVIF", "RGB"), ("PPM", "L"), ("TIFF", "CMYK"), ("TIFF", "I;16"), ("PPM", "I;16"), ("PNG", "I;16")],
)  # fmt: skip
def test_decode_formats_and_modes(image_format, mode):
    grey, buffer = Image.linear_gradient("L"), io.BytesIO()
    (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)).save(
        buffer, image_format
    )
    assert np.abs(np.asarray(decode_image(buffer.getvalue())) - np.asarray(grey, int)[:, :, None]).mean() < 2


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_decode_infers_bit_depth_of_16_bit_files(image_format, white):
    data = encode_as(Image.fromarray((0.9 * RAMP * white / 255).round().astype(np.uint16)), image_format)
    assert np.abs(np.asarray(decode_image(data))[..., 0] - 0.9 * RAMP).max() <= 1


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1), (0, 255), (0, 4095), (0, 65535)])
def test_decode_infers_range_of_float_tiffs(black, white):
    values = (black + RAMP / 255 * (white - black)).astype(np.float32)
    values[0, 0] = np.nan
    assert np.abs(np.asarray(decode_image(encode_as(Image.fromarray(values), "TIFF")))[1:, :, 0] - RAMP[1:]).max() <= 1


def encode_16_bit_png(values):
    def pack_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = struct.pack(">2I5B", 256, 256, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + pack_chunk(b"IHDR", header) + pack_chunk(b"IDAT", rows) + pack_chunk(b"IEND", b"")


def encode_16_bit_tiff(values, order="<", compression=1):
    pixels = values.astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if compression == 8 else pixels
    tags = {256: 256, 257: 256, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3, 278: 256, 279: len(pixels)}
    table = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return start + pixels + struct.pack(f"{order}H", len(tags)) + table + bytes(4)


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize(
    "encode",
    [
        encode_16_bit_png,
        encode_16_bit_tiff,
        lambda v: encode_16_bit_tiff(v, ">"),
        lambda v: encode_16_bit_tiff(v, "<", 8),
    ],
)
def test_decode_16_bit_colour(encode, white):
    colours = np.dstack([RAMP, RAMP.T, 255 - RAMP])
    assert np.abs(np.asarray(decode_image(encode((colours * white / 255).round()))) - colours).max() <= 1


def test_heic_error_names_the_format():
    with pytest.raises(UnusableImageError, match="is HEIC"):
        decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(500))


@pytest.mark.parametrize("angle", [90, 180, 270])
def test_rotated_image_gives_upright_crop_or_none(shared, locator, angle):
    paths = [min(directory.iterdir()) for directory in sorted((shared / "faces/lfw/train").iterdir())[:30]]
    paths += sorted((shared / "faces/london/images").rglob("*.jpg"))[::50]

    def align_rotated(angle):
        files = [encode_png(decode_image(path.read_bytes()).rotate(angle, expand=True)) for path in paths]
        records = align_images([SourceFile("", None, lambda data=data: data) for data in files], False, 112, locator)
        return [record.encoded_crop for record in records]

    outcomes = [
        rotated == upright for rotated, upright in zip(align_rotated(angle), align_rotated(0), strict=True) if rotated
    ]
    assert all(outcomes)
    assert len(outcomes) >= len(paths) - 1
