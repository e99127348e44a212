"""Inputs on which an audit can miss real images or raise a false alarm. Each builder returns an `AuditCase`."""

import io
import struct
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageDraw, ImageOps

from gating import encode_image, name_by_identity
from synthfaces.io.sources.packs import write_recordio
from synthfaces.privacy.outcomes import FOUND, INCONCLUSIVE, NO_SIGN

SOURCE_SIZE, NONMATED_COUNT = 30, 40


@dataclass
class AuditCase:
    # Paths or bytes, by name.
    synthetic: dict
    outcome: str
    # The names, or their prefixes, that the list must give as a copy or a likely match.
    expected_matches: list = field(default_factory=list)
    unsearched: list = field(default_factory=list)
    # None stands for `LfwFaces.source`.
    real: dict | None = None


class LfwFaces:
    """Aligned crops of LFW's training identities, sorted by decreasing image count."""

    def __init__(self, shared):
        directories = sorted((shared / "faces/lfw_color/train").iterdir())
        self.identities = sorted((sorted(directory.iterdir()) for directory in directories), key=len, reverse=True)
        self.source = name_by_identity("person", [paths[:3] for paths in self.identities[:SOURCE_SIZE]])
        self.nonmated_paths = [paths[0] for paths in self.identities[-NONMATED_COUNT:]]
        self.nonmated = name_by_identity("unenrolled", [[path] for path in self.nonmated_paths])

    def open_image(self, identity, index=0):
        return Image.open(self.identities[identity][index])

    def open_nonmated(self, index):
        return self.open_image(-NONMATED_COUNT - 1 - index)


def build_recordio(name, identities):
    with TemporaryDirectory() as directory:
        pack = Path(directory, "pack")
        write_recordio(pack, [[path.read_bytes() for path in group] for group in identities], 112)
        return {f"{name}.{suffix}": (pack / f"train.{suffix}").read_bytes() for suffix in ("rec", "idx")}


def build_grid(tiles, column_count):
    width, height = tiles[0].size
    grid = Image.new("RGB", (width * column_count, height * (len(tiles) // column_count)))
    for index, tile in enumerate(tiles):
        grid.paste(tile, (width * (index % column_count), height * (index // column_count)))
    return grid


def encode_frames(frames, image_format):
    frames[0].save(buffer := io.BytesIO(), image_format, save_all=True, append_images=frames[1:], quality=95)
    return buffer.getvalue()


def encode_with_exif_thumbnail(image, thumbnail):
    """Write an empty IFD0, then an IFD1 whose two tags give the thumbnail's offset and length."""
    data = encode_image(thumbnail)
    tags = struct.pack("<HHHIIHHIII", 2, 0x201, 4, 1, 44, 0x202, 4, 1, len(data), 0)
    image.save(buffer := io.BytesIO(), "JPEG", exif=b"Exif\0\0II*\0" + struct.pack("<IHI", 8, 0, 14) + tags + data)
    return buffer.getvalue()


def build_clean_with_clutter(faces):
    clutter = {".DS_Store": b"\0\0\0\1Bud1", ".git/objects/ab/c": b"x\x01\0", "README.md": b"# Faces"}
    return AuditCase(faces.nonmated | clutter, NO_SIGN)


def build_second_source_pack(faces):
    held_out = [paths[:1] for paths in faces.identities[SOURCE_SIZE : SOURCE_SIZE + 10]]
    real = build_recordio("train", [paths[:3] for paths in faces.identities[:SOURCE_SIZE]])
    real |= build_recordio("val", held_out)
    return AuditCase(
        faces.nonmated | name_by_identity("real", held_out), FOUND, [f"real{n}/" for n in range(10)], real=real
    )


def build_bystanders(faces):
    real, bystanders = dict(faces.source), range(SOURCE_SIZE, SOURCE_SIZE + 10)
    for index, bystander in enumerate(bystanders):
        tiles = [faces.open_image(bystander), faces.open_image(index, 5), Image.new("RGB", (112, 112))]
        real[f"person{index}/pair.jpg"] = encode_image(ImageOps.expand(build_grid(tiles, 3), 20))
    planted = name_by_identity("real", [faces.identities[bystander][1:4] for bystander in bystanders])
    return AuditCase(faces.nonmated | planted, FOUND, [f"real{index}/" for index in range(10)], real=real)


def build_strips_and_grids(faces):
    strip = build_grid([faces.open_image(0), faces.open_nonmated(0), faces.open_nonmated(0)], 3)
    grid = build_grid([faces.open_image(1), *[faces.open_nonmated(1)] * 8], 3)
    # Another image of a source identity, at 48 px.
    sheet = build_grid([*[faces.open_nonmated(2)] * 8, faces.open_image(2, 5)], 3).resize((144, 144))
    files = {
        "strip/0.jpg": encode_image(strip),
        "grid/0.png": encode_image(grid, "PNG"),
        "sheet/0.png": encode_image(sheet, "PNG"),
    }
    return AuditCase(faces.nonmated | files, FOUND, list(files))


def build_hidden_images(faces):
    files = {
        f"frames{index}/0.{suffix}": encode_frames([faces.open_nonmated(index), faces.open_image(index)], suffix)
        for index, suffix in enumerate(["gif", "tiff", "webp"])
    }
    files["exif/0.jpg"] = encode_with_exif_thumbnail(faces.open_nonmated(3), faces.open_image(3))
    hidden = build_grid([faces.open_nonmated(4), faces.open_image(4)], 2).convert("RGBA")
    hidden.putalpha(build_grid([Image.new("L", (112, 112), level) for level in (255, 0)], 2).convert("L"))
    files["alpha/0.png"] = encode_image(hidden, "PNG")
    files["unenrolled0/.ipynb_checkpoints/0-checkpoint.jpg"] = faces.identities[5][0]
    files["unenrolled1/.ipynb_checkpoints/0-checkpoint.jpg"] = faces.identities[5][0]
    files["loose.jpg"] = faces.identities[6][0]
    return AuditCase(faces.nonmated | files, FOUND, list(files))


def build_files_beside_pack(faces):
    files = build_recordio("train", [[path] for path in faces.nonmated_paths])
    files |= build_recordio("val", [faces.identities[0][:1]]) | {"examples/1.jpg": faces.identities[1][0]}
    return AuditCase(files, FOUND, ["val.rec:", "examples/1.jpg"])


def build_second_parquet_column(faces):
    images = [path.read_bytes() for path in faces.nonmated_paths]
    inputs = [faces.identities[0][0].read_bytes(), *[None] * (len(images) - 1)]
    table = pa.table({"image": images, "input": inputs, "label": range(len(images))})
    pq.write_table(table, buffer := io.BytesIO())
    return AuditCase({"data.parquet": buffer.getvalue()}, FOUND, ["data.parquet:input:0"])


def build_directory_beside_release(faces):
    files = {f"images/{name}": path for name, path in faces.nonmated.items()}
    return AuditCase(files | {"card.json": b"{}", "inputs/1.jpg": faces.identities[0][0]}, FOUND, ["inputs/1.jpg"])


def build_pdf(faces):
    return AuditCase(
        faces.nonmated | {"sheet.pdf": encode_image(faces.open_image(0), "PDF")}, INCONCLUSIVE, [], ["sheet.pdf"]
    )


def build_source_pdf(faces):
    real = faces.source | {"scans.pdf": encode_image(faces.open_image(SOURCE_SIZE), "PDF")}
    return AuditCase(faces.nonmated, INCONCLUSIVE, [], ["scans.pdf"], real)


def build_one_identity(faces):
    return AuditCase(faces.nonmated | name_by_identity("real", [faces.identities[7][3:8]]), FOUND, ["real0/"])


def add_frame(path):
    """Encode the image at `path` as a circular avatar with a wide white margin."""
    image, mask = Image.open(path).resize((160, 160)), Image.new("L", (160, 160))
    ImageDraw.Draw(mask).ellipse((0, 0, 160, 160), 255)
    return encode_image(
        ImageOps.expand(Image.composite(image, Image.new("RGB", (160, 160), "white"), mask), 80, "white")
    )


def build_shared_frame(faces):
    real, synthetic = (
        {name: add_frame(path) for name, path in group.items()} for group in (faces.source, faces.nonmated)
    )
    return AuditCase(synthetic, NO_SIGN, real=real)


BUILDERS = [
    build_clean_with_clutter, build_second_source_pack, build_bystanders, build_strips_and_grids, build_hidden_images,
    build_files_beside_pack, build_second_parquet_column, build_directory_beside_release, build_pdf, build_source_pdf,
    build_one_identity, build_shared_frame,
]  # fmt: skip
