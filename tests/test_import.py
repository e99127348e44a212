"""Detection, alignment and import of datasets and benchmarks."""

import shutil
import struct
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageOps

from support import create_noise_faceset
from synthfaces.alignment.detectors import suppress_non_maxima
from synthfaces.alignment.importing import import_benchmark, import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.alignment.warp import get_template, warp_face
from synthfaces.core import faceset as faceset_module
from synthfaces.core import weights
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image, encode_png
from synthfaces.evaluation.verification import evaluate_verification
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.io.sources.packs import write_recordio

PAIRS = "2\t1\ns31\t1\t2\ns31\t1\ts32\t1\ns33\t1\t2\ns33\t1\ts34\t10\n"


def run_import(source, runtime, **settings):
    output_directory, rejections_path = source.parent / "out", source.parent / "rejected.csv"
    summary = import_dataset(
        source, ImportSettings(path=".", **settings), FaceLocator(runtime), output_directory, rejections_path
    )
    return FaceSet(output_directory), summary, dict(pd.read_csv(rejections_path).to_numpy())


@pytest.fixture
def face_image(orl_directory):
    return Image.open(orl_directory / "test/s31/s31_0001.pgm")


def test_orl_repair_leaves_two_corrupt_files(orl_directory):
    sizes = {file.name: file.stat().st_size for file in orl_directory.rglob("*.pgm")}
    assert len(sizes) == 400
    assert {name for name, size in sizes.items() if size != 10318} == {"s08_0010.pgm", "s09_0008.pgm"}


@pytest.mark.parametrize(("size", "scale"), [(112, 1.3), (128, 4.5), (64, 0.8)])
def test_warp_maps_landmarks_to_template(size, scale):
    rotation = np.array([[np.cos(0.4), np.sin(0.4)], [-np.sin(0.4), np.cos(0.4)]])
    landmarks = get_template(size) @ rotation * scale + [250, 40]
    y, x = np.mgrid[:800, :800]
    spot = np.exp(-((x - landmarks[2, 0]) ** 2 + (y - landmarks[2, 1]) ** 2) / (2 * (3 * scale) ** 2))
    crop = np.asarray(warp_face(Image.fromarray((255 * spot).astype(np.uint8)), landmarks, size)).astype(float)
    y, x = np.mgrid[:size, :size]
    assert [np.average(x, weights=crop), np.average(y, weights=crop)] == pytest.approx(get_template(size)[2], abs=0.1)


@pytest.mark.parametrize("central_size", [(92, 112), (46, 56)])
def test_central_face_is_preferred_to_larger_face(face_image, runtime, central_size):
    canvas = Image.new("RGB", (700, 400), "grey")
    canvas.paste(face_image.resize((230, 280)), (10, 60))
    canvas.paste(face_image.resize(central_size), (350 - central_size[0] // 2, 200 - central_size[1] // 2))
    (face,) = FaceLocator(runtime)([canvas])
    assert np.abs(face.landmarks[2] - [350, 200]).max() < central_size[0] / 3


def test_nms_with_negative_coordinates_keeps_images_separate():
    boxes = torch.tensor([[2.0, 2, 30, 30], [-29, -29, -1, -1], [-28, -29, 0, -1]])
    assert suppress_non_maxima(boxes, torch.tensor([0.9, 0.8, 0.7]), torch.tensor([0, 1, 1]), 0.7).tolist() == [0, 1]


def test_every_file_is_stored_or_rejected_with_reason(face_image, runtime, tmp_path):
    source = tmp_path / "photos" / "unpacked"
    for name in "Zoë B", "=cmd|x", "__MACOSX":
        (source / name).mkdir(parents=True)
    face_image.save(source / "Zoë B/plain.PNG")
    exif = Image.Exif()
    exif[274] = 6
    face_image.rotate(90, expand=True).save(source / "Zoë B/turned.png", exif=exif)
    Image.fromarray(np.asarray(face_image).astype(np.uint16) * 257).save(source / "Zoë B/deep.png")
    face_image.resize((1840, 2240)).save(source / "Zoë B/large.jpg")
    face_image.save(source / "loose.png")
    face_image.resize((8, 8)).save(source / "Zoë B/tiny.png")
    Image.new("RGB", (99, 99)).save(source / "=cmd|x/blank.png")
    (source / "Zoë B/cut.png").write_bytes((source / "Zoë B/plain.PNG").read_bytes()[:900])
    header = b"IHDR" + struct.pack(">2I5B", 50000, 50000, 8, 2, 0, 0, 0)
    (source / "Zoë B/bomb.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    (source / "Zoë B/gone.png").symlink_to("nowhere")
    for system_file in ".DS_Store", "Zoë B/Thumbs.db", "__MACOSX/x.png":
        (source / system_file).write_text("x")

    faceset, summary, rejected = run_import(source.parent, runtime)
    assert {name.removeprefix("unpacked/"): reason for name, reason in rejected.items()} == {
        "loose.png": "has no identity",
        "Zoë B/tiny.png": "no face found",
        "=cmd|x/blank.png": "no face found",
        "Zoë B/cut.png": "does not decode",
        "Zoë B/bomb.png": "larger than 150 megapixels",
        "Zoë B/gone.png": "cannot be read (No such file or directory)",
    }
    assert (summary["images"], summary["rejected"], faceset.identities) == (4, 6, ["Zoë B"])
    sixteen_bit, large, original, rotated = next(faceset.crops(1)).astype(int)
    assert np.abs(sixteen_bit - original).max() <= 1
    assert np.abs(rotated - original).max() <= 1
    assert np.abs(large - original).mean() < 15


def test_aligned_crops_are_unchanged_and_formula_names_are_escaped(face_image, orl_faces, runtime, tmp_path):
    (tmp_path / "crops/=a").mkdir(parents=True)
    decode_image(orl_faces.read_image(0)).save(tmp_path / "crops/=a/1.jpg")
    face_image.save(tmp_path / "crops/=a/2.jpg")
    faceset, _, rejected = run_import(tmp_path / "crops", runtime, aligned=True)
    assert list(faceset.iter_encoded()) == [(tmp_path / "crops/=a/1.jpg").read_bytes()]
    assert rejected == {"'=a/2.jpg": "not square, so not an aligned crop"}


def test_unaligned_images_of_crop_size_are_not_prealigned(face_image, runtime, tmp_path):
    unaligned = ImageOps.expand(face_image, (66, 56), "grey").resize((112, 112))
    write_recordio(tmp_path / "pack", [[encode_png(unaligned)] * 3], 112)
    assert run_import(tmp_path / "pack", runtime)[0].read_image(0) != encode_png(unaligned)
    with pytest.raises(StudyError, match="marked as aligned, but its faces are not"):
        run_import(tmp_path / "pack", runtime, aligned=True)


def test_retinaface_decodes_anchors(runtime, tmp_path):
    """All convolutions are zero, and the biases make each 256 px anchor a face."""
    conv_shapes = {"body.stage1.0.0": (8, 3, 3), **{f"fpn.output{n}.0": (8, 8, 1) for n in (1, 2, 3)}}
    conv_shapes |= {f"fpn.merge{n}.0": (8, 8, 3) for n in (1, 2)}
    blocks = [f"body.stage{stage}.{block}" for stage, count in ((1, 6), (2, 6), (3, 2)) for block in range(count)]
    for name in blocks[1:]:
        conv_shapes |= {f"{name}.0": (8, 1, 3), f"{name}.3": (8, 8, 1)}
    branches = {"conv3X3": (4, 8, 3), "conv5X5_1": (2, 8, 3)} | dict.fromkeys(
        ["conv5X5_2", "conv7X7_2", "conv7x7_3"], (2, 2, 3)
    )
    conv_shapes |= {f"ssh{n}.{name}.0": shape for n in (1, 2, 3) for name, shape in branches.items()}
    state = {}
    for name, (out_channels, in_channels, kernel) in conv_shapes.items():
        norm = f"{name[:-1]}{int(name[-1]) + 1}"
        state[f"{name}.weight"] = torch.zeros(out_channels, in_channels, kernel, kernel)
        state |= {
            f"{norm}.{part}": torch.ones(out_channels) for part in ("weight", "bias", "running_mean", "running_var")
        }
    for level in range(3):
        biases = {"Class": [0, 9 * (level == 2), 0, 0], "Bbox": [0, 0, -5, -5] * 2, "Landmark": [1, -0.5] * 10}
        for head, bias in biases.items():
            state[f"{head}Head.{level}.conv1x1.weight"] = torch.zeros(len(bias), 8, 1, 1)
            state[f"{head}Head.{level}.conv1x1.bias"] = torch.tensor(bias).float()
    torch.save({f"module.{key}": value for key, value in state.items()}, tmp_path / "detector.pth")
    (face,) = FaceLocator(runtime, tmp_path / "detector.pth")([Image.new("RGB", (32, 32))])
    assert face.box == pytest.approx(16 + 128 / np.e * np.array([-1, -1, 1, 1]))
    assert face.landmarks == pytest.approx(np.tile([16 + 25.6, 16 - 12.8], (5, 1)), abs=1e-4)


def test_directory_without_faces_is_rejected(runtime, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(StudyError, match="empty has no usable image"):
        run_import(tmp_path / "empty", runtime)


def test_shards_round_trip_in_order_and_load_with_pandas(monkeypatch, tmp_path):
    monkeypatch.setattr(faceset_module, "ROW_GROUP_SIZE", 4)
    monkeypatch.setattr(faceset_module, "ROW_GROUPS_PER_SHARD", 2)
    faceset = create_noise_faceset(tmp_path, ["007", "NA", "x"] * 7)
    table = pd.read_parquet(tmp_path)
    assert len(faceset.shards) == 3
    assert table["identity"].tolist() == ["007", "NA", "x"] * 7
    assert [faceset.read_image(row) for row in (20, 3)] == [table["image"][row]["bytes"] for row in (20, 3)]
    assert np.array_equal(np.concatenate(list(faceset.crops(2)))[9], decode_image(table["image"][9]["bytes"]))


def test_newer_format_version_and_wrong_kind_are_rejected(monkeypatch, tmp_path):
    weights.write_weights(tmp_path / "g", "generator", {"x": torch.ones(1)}, {})
    with pytest.raises(StudyError, match="holds a generator, not a recognizer"):
        load_iresnet(tmp_path / "g")
    create_noise_faceset(tmp_path / "set", "ab")
    monkeypatch.setattr(faceset_module, "FORMAT_VERSION", 0)
    with pytest.raises(StudyError, match="has format version 1"):
        FaceSet(tmp_path / "set")


def test_benchmark_keeps_pairs_without_detection(orl_directory, dlib, runtime, tmp_path):
    source = shutil.copytree(orl_directory / "test", tmp_path / "photos")
    Image.new("L", (92, 112), 90).save(source / "s32/s32_0001.pgm")
    (source / "s33/s33_0002.pgm").write_bytes(b"P5 broken")
    (tmp_path / "pairs.txt").write_text(PAIRS)
    faces, pairs, rejections_path, scores = (
        tmp_path / name for name in ("faces", "pairs.csv", "rejected.csv", "scores.csv")
    )
    summary = import_benchmark(
        source, tmp_path / "pairs.txt", ImportSettings(path="."), FaceLocator(runtime), faces, pairs, rejections_path
    )
    result = evaluate_verification(FaceSet(faces), pairs, dlib, scores)
    assert (summary["images"], summary["rejected"], result["pairs"]) == (5, 2, 4)
    genuine, undetected, unreadable, _ = pd.read_csv(scores)["score"]
    assert genuine > undetected > unreadable == -1
