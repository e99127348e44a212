"""Calibration, power, portraits, resemblance and the export of releases, on synthetic data."""

import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support import build_source_index, create_clustered_embeddings, create_noise_faceset, match_rows
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image, encode_png, resize_image
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.sources import packs
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.pairs import read_pairs
from synthfaces.privacy.audit import compare_training_with_unseen, find_class_portraits
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.power import draw_probes
from synthfaces.privacy.release import write_release
from synthfaces.privacy.settings import ReleaseSettings


def test_threshold_flags_one_percent_of_nonmated_images():
    source = build_source_index(*create_clustered_embeddings(500, 4))
    matches, calibration = match_rows(*create_clustered_embeddings(3000, 1, seed=1), source), source.calibration
    assert 0.003 < matches.table["flagged"].mean() < 0.025
    assert calibration.get_false_positive_rate(99) == pytest.approx(0.01, rel=0.1)
    assert (calibration.duplicate_label_count, calibration.mislabelled_image_count) == (0, 0)


@pytest.mark.parametrize("fault", ["split in two", "split in four", "mislabelled"])
def test_label_errors_do_not_raise_thresholds(fault):
    real, labels = create_clustered_embeddings(200, 8)
    rows, faulty = np.arange(1600), labels.copy()
    if fault == "mislabelled":
        faulty[::25] = (labels[::25] + 7) % 200
    else:
        faulty[:160] += 200 * (rows[:160] % (2 if fault == "split in two" else 4))
    clean, actual = fit_calibration(real, labels), fit_calibration(real, np.unique(faulty, return_inverse=True)[1])
    assert actual.get_image_threshold(99) <= clean.get_image_threshold(99) + 0.005
    assert actual.get_centroid_threshold(99) <= clean.get_centroid_threshold(99) + 0.005


def compute_mean_power(embeddings, labels):
    """Use a judge that returns each row's embedding, regardless of how its image is degraded."""
    calibration, rng = fit_calibration(embeddings, labels), np.random.default_rng(0)
    requested_rows, image = [], encode_png(Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)))

    def embed(crops):
        return embeddings[requested_rows[-len(crops) :]]

    probes = draw_probes(
        lambda row: requested_rows.append(row) or image, embed, embeddings, labels, np.ones(len(labels), bool)
    )
    return probes.estimate_power(
        probes.details if probes.identity_count else np.zeros((1, 12)), calibration.get_image_threshold(99)
    ).mean()


@pytest.mark.parametrize("spread", [1.6, 2.5, 100])
def test_weak_judge_has_low_power(spread):
    assert compute_mean_power(*create_clustered_embeddings(20, 5, spread)) < 0.4


def test_power_bound_grows_with_identity_count():
    assert (
        compute_mean_power(*create_clustered_embeddings(4, 20))
        < 0.5
        < 0.9
        < compute_mean_power(*create_clustered_embeddings(40, 2))
    )


def test_power_is_nan_without_two_identities_or_two_images():
    assert np.isnan(compute_mean_power(*create_clustered_embeddings(20, 1)))
    assert np.isnan(compute_mean_power(*create_clustered_embeddings(1, 5)))


@pytest.mark.parametrize("repeated", [5, 100])
def test_unlabelled_repeated_identities_do_not_raise_threshold(repeated):
    real, labels = create_clustered_embeddings(100, 4)
    is_selected = (np.arange(400) % 4 == 0) | (labels < repeated)
    clean, actual = (
        fit_calibration(real[is_selected], labels[is_selected]),
        fit_calibration(real[is_selected], np.arange(is_selected.sum())),
    )
    assert actual.get_image_threshold(99) <= clean.get_image_threshold(99) + 0.005


def test_one_image_or_centroid_flags_whole_identity():
    real, real_labels = create_clustered_embeddings(200, 4, size=256)
    synthetic, labels = create_clustered_embeddings(3, 40, size=256, seed=2)
    synthetic[0] = real[17]
    # Each of these is far from the real image, but their mean is not.
    synthetic[labels == 1] = l2_normalize(
        0.07 * real[5] + l2_normalize(np.random.default_rng(9).standard_normal((40, 256)))
    )
    matches = match_rows(synthetic, labels, build_source_index(real, real_labels), 100).table
    assert matches.groupby(labels)["flagged"].sum().tolist() == [1, 0, 0]
    assert matches.groupby(labels)["identity_flagged"].mean().tolist() == [1, 1, 0]
    assert (matches["nearest"][0], matches["centre_nearest"][40]) == (17, 5)


def test_weak_class_portraits_are_detected_but_equal_labels_alone_are_not(tmp_path):
    real, labels = create_clustered_embeddings(100, 2)
    nonmated = create_clustered_embeddings(100, 2, seed=5)[0]
    faceset, portraits = (
        create_noise_faceset(tmp_path, [f"{label:03d}" for label in labels]),
        l2_normalize(nonmated + 0.45 * real),
    )
    assert match_rows(portraits, labels, build_source_index(real, labels)).table["identity_flagged"].mean() < 0.7
    assert find_class_portraits(faceset, portraits, faceset, real).mean() > 0.95
    assert not find_class_portraits(faceset, nonmated, faceset, real).any()


def test_unseen_comparison_equalises_gallery_sizes():
    training, unseen, passed = (
        create_clustered_embeddings(200, 9, seed=1),
        create_clustered_embeddings(30, 3, seed=2),
        np.ones(600, bool),
    )
    nonmated = create_clustered_embeddings(600, 1, seed=3)[0]
    control = compare_training_with_unseen(nonmated, passed, training, unseen, 0)
    assert (control["people"], control["photos_each"]) == (30, 3)
    assert control["chance_low"] < control["nearer_training"] < control["chance_high"]
    leaking = compare_training_with_unseen(l2_normalize(nonmated + training[0][::3]), passed, training, unseen, 0)
    assert leaking["nearer_training"] > leaking["chance_high"]


def test_search_of_50000_against_50000_stays_under_2_gb(tmp_path):
    program = """
import re, sys, numpy as np
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.matching import AuditedFaces, SourceIndex, find_matches
from synthfaces.privacy.null_model import fit_null_model
Runtime.create("cpu")
rng, labels = np.random.default_rng(0), np.arange(50_000) // 10
real, synthetic = (l2_normalize(rng.standard_normal((50_000, 16), np.float32)) for _ in range(2))
source = SourceIndex(real, np.ones(50_000, bool), fit_calibration(real, labels), fit_null_model(real, labels))
find_matches(AuditedFaces.from_rows(synthetic, labels), source, 99).table.to_parquet(sys.argv[1])
# getrusage would give the peak of the test process that started this one, if that is higher.
print(1024 * int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "matches"])) < 2e9


@pytest.fixture
def release(tmp_path):
    faceset = create_noise_faceset(tmp_path / "set", [f"Ann{index:02d}" for index in range(12) for _ in range(3)])
    settings, directory = ReleaseSettings(formats=["recordio", "verification", "parquet"]), tmp_path / "release"
    write_release(faceset, np.ones(36, bool), settings, 0, 1, directory)
    return faceset, write_release(faceset, faceset.labels >= 2, settings, 0, 2, directory), directory


def test_release_contains_passed_images_under_new_names(release):
    faceset, summary, directory = release
    label_by_image = dict(zip(faceset.iter_encoded(), faceset.labels.tolist(), strict=True))
    sources = [
        {label_by_image[file.read_bytes()] for file in identity.iterdir()}
        for identity in sorted((directory / "images").iterdir())
    ]
    order = [label for (label,) in sources]
    assert (summary["identities"], summary["images"]) == (10, 30)
    assert sorted(order) == list(range(2, 12)) != order
    assert not any(b"Ann" in file.read_bytes()[:200] or "Ann" in str(file) for file in directory.rglob("*.*"))
    packed = FaceSet(directory / "parquet")
    assert list(packed.table) == ["identity", "name"]
    assert list(packed.iter_encoded()) == [(directory / "images" / name).read_bytes() for name in packed.table["name"]]


def read_resized(file):
    return encode_png(resize_image(decode_image(file.read()), 112))


def test_released_recordio_round_trips(release):
    directory = release[2]
    packed, image_files = open_source(directory / "recordio").files, open_source(directory / "images").files
    assert [(int(file.identity), file.read()) for file in packed] == [
        (int(file.identity), read_resized(file)) for file in image_files
    ]
    assert (directory / "recordio/property").read_text() == "10,112,112"


def test_verification_bin_matches_pairs_file(release):
    directory = release[2]
    protocol = read_pairs(directory / "pairs.txt", open_source(directory / "images").files)
    pairs, fold_count = protocol.pairs, protocol.fold_count
    images, is_mated = pickle.loads((directory / "verification.bin").read_bytes())
    assert images == [read_resized(file) for pair in pairs for file in (pair.first, pair.second)]
    assert is_mated == [pair.is_mated for pair in pairs]
    assert len(set(pairs)) == len(pairs) == 60
    fold_identities = [
        {file.identity for pair, pair_fold in zip(*protocol, strict=True) if pair_fold == fold for file in pair[:2]}
        for fold in range(fold_count)
    ]
    assert sum(map(len, fold_identities)) == 10


@pytest.mark.parametrize("layout", ["indexed", "multipart"])
def test_record_chunking_matches_mxnet(reference, layout):
    directory = reference / "files/recordio" / layout
    data = (directory / "train.rec").read_bytes()
    offsets = sorted(int(line.split()[1]) for line in (directory / "train.idx").read_text().splitlines())
    for start, end in zip(offsets, [*offsets[1:], len(data)], strict=True):
        parts, position = [], start
        while position < end:
            length = struct.unpack_from("<I", data, position + 4)[0] & (1 << 29) - 1
            parts.append(data[position + 8 : position + 8 + length])
            position += 8 + length + -length % 4
        assert packs._frame_record(packs.RECORDIO_MAGIC.join(parts)) == data[start:end]
