"""The inventory lists every image under a path, and names the content that it cannot search."""

import base64
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from support import write_files
from synthfaces.core.errors import UnusableImageError
from synthfaces.core.images import extract_hidden_images
from synthfaces.io.sources.inventory import list_contents
from synthfaces.io.sources.packs import write_recordio
from synthfaces.study.fingerprints import compute_hidden_files_fingerprint, compute_source_fingerprint


def build_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8))


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def build_zip(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members:
            archive.writestr(name, data)
    return buffer.getvalue()


def build_parquet(columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


def split_contents(path):
    items = list(list_contents(path, set()))
    return {item.data for item in items if not item.problem}, {item.name for item in items if item.problem}


IMAGES = [encode_image(build_image(seed)) for seed in range(16)]
JPEG = encode_image(build_image(0), "JPEG")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_every_container_and_hidden_directory_is_listed(tmp_path):
    write_recordio(tmp_path / "pack", [[IMAGES[0]], [IMAGES[1]]], 112)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "pack/train.rec", "val.rec")
    write_recordio(tmp_path / "other", [[IMAGES[2]]], 112)
    columns = {"image": [{"bytes": IMAGES[3]}], "input": [IMAGES[4]], "views": [[IMAGES[5], IMAGES[6]]], "age": [30]}
    files = {
        "table.parquet": build_parquet(columns),
        ".ipynb_checkpoints/a-checkpoint.png": IMAGES[7],
        "no_extension": IMAGES[8],
        "notes.txt": IMAGES[9],
        "._disguised.png": IMAGES[10],
        "nested.zip": build_zip([("inner.zip", build_zip([(".hidden/a.png", IMAGES[11])]))]),
        "updated.zip": build_zip([("a.png", IMAGES[12]), ("a.png", IMAGES[13])]),
        "sheet.xlsx": build_zip([("xl/workbook.xml", b"<workbook/>"), ("xl/media/image1.png", IMAGES[14])]),
        "pairs.bin": pickle.dumps(([IMAGES[15]] * 8, [True, False] * 2)),
    }
    assert split_contents(write_files(tmp_path, files)) == (set(IMAGES), set())
    assert split_contents(tmp_path / "a.tar.gz") == (set(IMAGES[:2]), set())


def test_system_and_text_files_are_neither_searched_nor_reported(tmp_path):
    files = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "a/Thumbs.db": b"\xd0\xcf\x11\xe0\0",
        "__MACOSX/._a.jpg": b"\x00\x05\x16\x07\0",
        ".git/objects/ab/cdef": b"x\x01\0",
        ".gitkeep": b"",
        "README.md": "Gesichter für Tests".encode(),
        "labels.csv": "name,age".encode("utf-16"),
        "ages.parquet": build_parquet({"name": ["a"], "embedding": [[0.0] * 512]}),
    }
    assert split_contents(write_files(tmp_path, files)) == (set(), set())


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("sheet.pdf", encode_image(build_image(0), "PDF")),
        ("minimal.txt", b"%PDF-1.4\n"),
        ("plots.ipynb", b'{"image/png": "' + base64.b64encode(IMAGES[0]) + b'"}'),
        ("faces.tsv", b"m.01\t" + base64.b64encode(JPEG)),
        ("pixels.npy", b"\x93NUMPY\x01\0" + bytes(99)),
        ("clip.mp4", b"\0\0\0\x18ftypmp42"),
        ("empty.jpg", b""),
        ("cut.zip", build_zip([("a.png", IMAGES[0])])[:-30]),
        ("weights.pkl", pickle.dumps({"a": 1})),
        ("arrays.parquet", build_parquet({"pixels": [[0] * 3072]})),
        ("text.parquet", build_parquet({"jpeg": [base64.b64encode(JPEG).decode()]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsearchable_content_is_reported(tmp_path, name, data):
    images, unsearched = split_contents(write_files(tmp_path, {name: data}))
    assert (images, [item_name.split(":")[0] for item_name in unsearched]) == (set(), [name])


def test_deeply_nested_archives_are_reported(tmp_path):
    data = IMAGES[0]
    for _ in range(6):
        data = build_zip([("a.zip", data)])
    images, unsearched = split_contents(write_files(tmp_path, {"a.zip": data}))
    assert (images, len(unsearched)) == (set(), 1)


def test_new_hidden_file_changes_only_inventory_fingerprint(tmp_path):
    path = str(write_files(tmp_path, {"a/1.png": IMAGES[0]}))
    visible, hidden = compute_source_fingerprint(path), compute_hidden_files_fingerprint(path)
    write_files(tmp_path, {".DS_Store": b"\0", ".git/index": b"\0"})
    assert compute_hidden_files_fingerprint(path) == hidden
    write_files(tmp_path, {"a/.ipynb_checkpoints/1.png": IMAGES[1]})
    assert (compute_source_fingerprint(path), compute_hidden_files_fingerprint(path) != hidden) == (visible, True)


@pytest.mark.parametrize("image_format", ["GIF", "TIFF", "WEBP", "PNG", "MPO"])
def test_additional_frames_are_extracted(image_format):
    frames = [Image.new("RGB", (32, 32), (level,) * 3) for level in (20, 120, 220)]
    hidden = extract_hidden_images(encode_image(frames[0], image_format, save_all=True, append_images=frames[1:]))
    assert [np.mean(image) for image in hidden] == pytest.approx([120, 220], abs=3)


def test_appended_images_and_pixels_under_transparency_are_extracted():
    transparent = build_image(1)
    transparent.putalpha(0)
    for data in JPEG + IMAGES[1], encode_image(transparent):
        assert [image.tobytes() for image in extract_hidden_images(data)] == [build_image(1).tobytes()]
    blank = encode_image(Image.new("RGBA", (32, 32)))
    assert [extract_hidden_images(data) for data in (JPEG, IMAGES[0], blank)] == [[], [], []]


def test_long_animation_is_rejected():
    frames = [build_image(seed) for seed in range(40)]
    with pytest.raises(UnusableImageError, match="has 40 frames"):
        extract_hidden_images(encode_image(frames[0], "GIF", save_all=True, append_images=frames[1:]))
