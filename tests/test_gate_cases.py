"""Regression tests for inputs on which real identities could pass the gate. Reruns are in test_withdrawal.py."""

from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from gating import (
    AuditedSource,
    CachedEmbedder,
    CachedLocator,
    ImportedSet,
    encode_image,
    encode_transformed,
    name_by_identity,
    write_directory,
)
from support import TINY_RECOGNIZER
from synthfaces.core.images import decode_image
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.sources.packs import write_recordio
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.privacy import outcomes


@pytest.fixture(scope="module")
def lfw(shared):
    """Each identity's image paths, sorted by decreasing image count."""
    directories = sorted((shared / "faces/lfw/train").iterdir())
    return sorted((sorted(directory.iterdir()) for directory in directories), key=len)[::-1]


@pytest.fixture(scope="module")
def write_files(tmp_path_factory):
    return partial(write_directory, tmp_path_factory.mktemp("cases"))


@pytest.fixture(scope="module")
def auto_runtime():
    return Runtime.create("cpu", "auto")


@pytest.fixture(scope="module")
def locator(runtime):
    return CachedLocator(runtime)


@pytest.fixture(scope="module")
def build_source(write_files, locator):
    return lambda files, judge, **settings: AuditedSource(write_files(files), judge, locator, **settings)


@pytest.fixture(scope="module")
def edgeface(shared, auto_runtime):
    return CachedEmbedder(shared / "models/edgeface_xs.safetensors", auto_runtime)


@pytest.fixture(scope="module")
def enrolled(lfw):
    """The first three images of 60 identities. Their other images are in no source."""
    return [paths[:3] for paths in lfw[:60]]


@pytest.fixture(scope="module")
def nonmated(lfw):
    return name_by_identity("unenrolled", [paths[:1] for paths in lfw[-120:]])


@pytest.fixture(scope="module")
def source(enrolled, edgeface, build_source):
    return build_source(name_by_identity("person", enrolled), edgeface)


@pytest.fixture(scope="module")
def dlib_source(enrolled, auto_runtime, build_source):
    return build_source(name_by_identity("person", enrolled), CachedEmbedder("dlib", auto_runtime))


def get_passed_real_identities(verdict):
    return {identity for identity in verdict["passed"] if not identity.startswith("unenrolled")}


def test_nonmated_set_is_cleared(source, write_files, nonmated):
    verdict = source.run_gate(write_files(nonmated))
    assert (verdict["status"], verdict["has_real_people"]) == ("cleared", False)
    assert len(verdict["passed"]) >= 110


def test_identity_forgotten_before_first_verdict_leaves_set_unchecked(
    enrolled, write_files, dlib_source, build_source, nonmated
):
    """The identity's images are deleted, so no search can find it."""
    remaining = build_source(name_by_identity("person", enrolled), dlib_source.judge, forgotten=["a digest"])
    verdict = remaining.run_gate(write_files(nonmated))
    assert (verdict["status"], verdict["passed"]) == ("not checked", set())
    assert "has lost pictures or people" in verdict["reason"]


def test_unlabelled_source_with_repeated_identities_clears_nothing(lfw, write_files, dlib_source, build_source):
    unique_files = {f"{index}.jpg": paths[0] for index, paths in enumerate(lfw[:80])}
    repeats = {f"again{index}.jpg": paths[1] for index, paths in enumerate(lfw[:5])}
    clean, with_repeats = (build_source(files, dlib_source.judge) for files in (unique_files, unique_files | repeats))
    assert with_repeats.calibration.get_image_threshold(99) <= clean.calibration.get_image_threshold(99) + 0.002
    verdict = with_repeats.run_gate(write_files(name_by_identity("real", [paths[2:5] for paths in lfw[5:15]])))
    assert (verdict["status"], verdict["passed"], verdict["power"]) == ("leaks", set(), None)


def test_images_rejected_by_import_are_searched(lfw, enrolled, write_files, nonmated, edgeface, build_source):
    rejected = lfw[60:80]
    files = {
        f"avif{index}/1.avif": encode_image(Image.open(paths[0]), "AVIF", 80)
        for index, paths in enumerate(rejected[:4])
    }
    files |= {f"loose{index}.jpg": paths[0] for index, paths in enumerate(rejected[4:8])}
    for index, (paths, angle) in enumerate(zip(rejected[8:], [90, 180, 270] * 4, strict=True)):
        files[f"turned{index}/1.jpg"] = encode_image(Image.open(paths[0]).rotate(angle))
    source = build_source(name_by_identity("person", enrolled[:20]) | files | {"README": b"Some faces."}, edgeface)
    assert source.coverage == {"pictures": 80}
    for image_index, reason in (0, outcomes.COPY), (1, outcomes.MATCH):
        mated = name_by_identity("real", [paths[image_index : image_index + 1] for paths in rejected])
        verdict = source.run_gate(write_files(mated | nonmated))
        assert not get_passed_real_identities(verdict)
        withheld = verdict["withheld"]
        assert (withheld["reason"][withheld["identity"].str.startswith("real")] == reason).sum() >= 19


HEIC = b"\0\0\0\x18ftypheic" + bytes(99)
BLANK = encode_image(Image.new("L", (99, 99), 128))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"ann/1.heic": HEIC}, "1 person of its source could not be searched for"),
        ({"loose.heic": HEIC}, "1 person of its source could not be searched for"),
        ({"ann/1.jpg": BLANK}, "1 person of its source could not be searched for"),
        ({"person0/8.heic": HEIC, "person1/8.jpg": BLANK}, "2 of its source's 26 pictures are unreadable"),
    ],
)
def test_incompletely_searched_source_clears_nothing(
    enrolled, write_files, nonmated, source, build_source, files, reason
):
    incomplete_source = build_source(name_by_identity("person", enrolled[:8]) | files, source.judge)
    verdict = incomplete_source.run_gate(write_files(dict(list(nonmated.items())[:10])))
    assert (verdict["status"], verdict["passed"]) == ("not checked", set())
    assert reason in verdict["reason"]


@pytest.mark.parametrize("image_count", [1, 3])
def test_duplicate_files_do_not_inflate_power_of_weak_judge(
    lfw, enrolled, write_files, auto_runtime, build_source, tmp_path, image_count
):
    IResNet(IResNetShape(**TINY_RECOGNIZER)).save(tmp_path / "weak")
    files = name_by_identity("person", [paths[:image_count] for paths in enrolled[:30]])
    duplicates = {
        name.replace(".jpg", " (1).jpg"): encode_transformed(path, ImageOps.mirror) for name, path in files.items()
    }
    duplicates |= {name.replace(".jpg", " (2).jpg"): path for name, path in files.items()}
    source = build_source(files | duplicates, Embedder(tmp_path / "weak", auto_runtime))
    assert source.calibration.repeated_image_count == len(duplicates)
    verdict = source.run_gate(write_files(name_by_identity("real", [paths[3:5] for paths in lfw[:30]])))
    assert verdict["status"] != "cleared"
    assert not verdict["passed"]


def test_rotated_copies_in_recordio_are_detected(source, write_files):
    crops = [decode_image(image) for image in source.faceset.iter_encoded()]
    pack = write_files({}) / "pack"
    write_recordio(
        pack, [[encode_image(crop.rotate(90 * (1 + index % 3)))] for index, crop in enumerate(crops[:120:3])], 112
    )
    verdict = source.run_gate(pack)
    assert (verdict["status"], verdict["passed"], verdict["copies"]) == ("leaks", set(), 40)


def test_rotated_mated_images_are_withheld(source, lfw, write_files, nonmated, edgeface, locator):
    imported = ImportedSet(
        write_files(name_by_identity("real", [paths[4:5] for paths in lfw[:9]]) | nonmated), edgeface, locator
    )
    rows = zip(imported.faceset.iter_encoded(), imported.faceset.table["identity"], strict=True)
    rotated = [
        decode_image(image).rotate((90 + index % 3 * 90) * name.startswith("real"))
        for index, (image, name) in enumerate(rows)
    ]
    write_recordio(pack := write_files({}) / "pack", [[encode_image(crop)] for crop in rotated], 112)
    verdict = source.run_gate(pack)
    assert (verdict["status"], verdict["outcome"]) == ("partly cleared", "real people found")
    assert min(map(int, verdict["passed"])) >= 9


def make_blur(radius):
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


def compress_image(image):
    return decode_image(encode_image(image, quality=5))


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(make_blur(4), id="blurred"),
        pytest.param(compress_image, id="compressed"),
        pytest.param(lambda image: ImageOps.mirror(image).resize((48, 48)), id="mirrored and downscaled"),
        pytest.param(lambda image: compress_image(make_blur(2)(image)).point(lambda level: level // 2), id="combined"),
    ],
)
def test_degraded_copies_are_detected_by_pixels(dlib_source, enrolled, write_files, nonmated, transform):
    copies = name_by_identity("real", [[encode_transformed(paths[0], transform)] for paths in enrolled[:40]])
    verdict = dlib_source.run_gate(write_files(copies | nonmated))
    withheld_copies = verdict["withheld"][verdict["withheld"]["identity"].str.startswith("real")]
    assert not get_passed_real_identities(verdict)
    assert set(withheld_copies["reason"]) == {outcomes.COPY}
    assert (withheld_copies["real_picture"] == withheld_copies["name"].str.replace("real", "person")).all()
    assert verdict["copies"] == len(withheld_copies) >= 35


@pytest.mark.parametrize("transform", [make_blur(4), compress_image])
def test_degraded_mated_images_are_withheld_from_high_quality_set(dlib_source, lfw, write_files, nonmated, transform):
    degraded = name_by_identity("real", [[encode_transformed(paths[4], transform)] for paths in lfw[:25]])
    assert not get_passed_real_identities(dlib_source.run_gate(write_files(degraded | nonmated)))


def test_blurred_portraits_with_source_labels_leak(source, lfw, write_files):
    verdict = source.run_gate(
        write_files(name_by_identity("person", [[encode_transformed(paths[4], make_blur(5))] for paths in lfw[:40]]))
    )
    assert (verdict["status"], verdict["passed"]) == ("leaks", set())


def test_many_matches_imply_missed_identities(dlib_source, lfw, write_files, nonmated):
    verdict = dlib_source.run_gate(write_files(name_by_identity("real", [paths[4:5] for paths in lfw[:40]]) | nonmated))
    assert (verdict["status"], verdict["passed"]) == ("leaks", set())
    assert verdict["remaining"] > 0.01


def test_removing_source_images_does_not_relax_verdict(
    source, enrolled, lfw, write_files, nonmated, build_source, tmp_path
):
    files = nonmated | {"real/0.jpg": lfw[0][5]}
    before = source.run_gate(write_files(files), tmp_path)
    smaller = build_source(name_by_identity("person", enrolled[1:]), source.judge)
    assert "real" in smaller.run_gate(write_files(files))["passed"]
    for _ in range(2):
        after = smaller.run_gate(write_files(files), tmp_path)
        assert after["status"] == "partly cleared"
        assert after["passed"] <= before["passed"] - {"real"}
    grown = smaller.run_gate(write_files(files | {"new/0.jpg": lfw[0][6]}), tmp_path)
    assert (grown["status"], grown["passed"]) == ("not checked", set())


@pytest.mark.parametrize("image_count", [3, pytest.param(15, marks=pytest.mark.slow)])
def test_planted_identities_are_withheld_and_most_nonmated_pass(lfw, write_files, edgeface, build_source, image_count):
    """The six identities with the most images are planted, the next 300 are non-mated, and the rest are enrolled."""
    planted, nonmated_paths = lfw[:6], [paths[:image_count] for paths in lfw[6:306]]
    real = [paths[:3] for paths in planted + lfw[306:]]
    source = build_source(name_by_identity("person", real), edgeface)
    mated = name_by_identity("real", [paths[3 : 3 + image_count] for paths in planted])
    verdict = source.run_gate(write_files(mated | name_by_identity("unenrolled", nonmated_paths)))
    full_size_passed = [
        f"unenrolled{index}" in verdict["passed"]
        for index, paths in enumerate(nonmated_paths)
        if len(paths) == image_count
    ]
    print(verdict["sentence"], f"{len(verdict['passed'])} of 300 pass;")
    print(f"{np.mean(full_size_passed):.3f} of the {len(full_size_passed)} with {image_count} images")
    assert (verdict["status"], verdict["outcome"]) == ("partly cleared", "real people found")
    assert not get_passed_real_identities(verdict)
    assert len(verdict["passed"]) >= 0.95 * len(nonmated_paths)
