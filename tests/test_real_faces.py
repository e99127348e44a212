"""Alignment, the packaged judge and the gate on real images."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

from support import build_source_index, match_rows
from synthfaces.alignment.detectors import UprightClassifier
from synthfaces.alignment.importing import import_benchmark, import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.evaluation.verification import evaluate_verification
from synthfaces.io.models.embedder import Embedder, embed_faceset
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.matching import measure_benchmark_overlap


def test_eye_landmark_error_on_london(shared, runtime):
    labels = pd.read_csv(shared / "faces/london/labels.csv").dropna(subset="left_eye_x")
    pupils = labels[["left_eye_x", "left_eye_y", "right_eye_x", "right_eye_y"]].to_numpy().reshape(-1, 2, 2)
    images = [decode_image((shared / "faces/london/images" / path).read_bytes()) for path in labels["path"]]
    eyes = np.stack([face.landmarks[:2] for face in FaceLocator(runtime)(images)])
    error = (
        np.linalg.norm(eyes - pupils, axis=2).mean(axis=1) / np.linalg.norm(pupils[:, 0] - pupils[:, 1], axis=1)
    ).mean()
    print(f"eye error {error:.4f}")
    assert error <= 0.035


def test_judge_accuracy_on_lfw(shared, dlib, runtime, tmp_path):
    lfw, faces, pairs = shared / "faces/lfw", tmp_path / "faces", tmp_path / "pairs.csv"
    import_benchmark(
        lfw / "test",
        lfw / "pairs.txt",
        ImportSettings(path="."),
        FaceLocator(runtime),
        faces,
        pairs,
        tmp_path / "rejected.csv",
    )
    result = evaluate_verification(FaceSet(faces), pairs, dlib, tmp_path / "scores.csv")
    print(result)
    assert (result["pairs"], result["folds"]) == (1200, 2)
    assert result["accuracy"] >= 0.973
    edgeface = Embedder(shared / "models/edgeface_xs.safetensors", runtime)
    print(result := evaluate_verification(FaceSet(faces), pairs, edgeface, tmp_path / "scores.csv"))
    assert result["accuracy"] >= 0.99


def encode_perturbed(path, variant):
    image, buffer = Image.open(path), io.BytesIO()
    image = [ImageOps.mirror(image), image.resize((150, 150)), image][variant]
    image.save(buffer, "JPEG", quality=40 if variant == 2 else 90)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def planted(shared, dlib, runtime, tmp_path_factory):
    """A source of 300 identities, and an audited set of their copies, their mated images and non-mated identities."""
    root = tmp_path_factory.mktemp("planted")

    def write_identity(directory, identity, images):
        (root / directory / identity).mkdir(parents=True)
        for index, data in enumerate(images):
            (root / directory / identity / f"{index}.jpg").write_bytes(data)

    identities = [sorted(directory.iterdir()) for directory in sorted((shared / "faces/lfw/train").iterdir())]
    for index, paths in enumerate(identities[:300]):
        write_identity("real", f"person{index}", [path.read_bytes() for path in paths[:3]])
        if len(paths) >= 6:
            write_identity("fake", f"other{index}", [path.read_bytes() for path in paths[3:6]])
        else:
            write_identity("fake", f"copy{index}", [encode_perturbed(paths[0], index % 3)])
    for index, paths in enumerate(identities[300:]):
        write_identity("fake", f"stranger{index}", [path.read_bytes() for path in paths[:3]])

    sets = []
    for name in "real", "fake":
        import_dataset(
            root / name, ImportSettings(path="."), FaceLocator(runtime), root / f"{name}.set", root / "rejected.csv"
        )
        sets += [faceset := FaceSet(root / f"{name}.set"), embed_faceset(faceset, dlib)]
    return sets


def test_dlib_flags_planted_identities(planted):
    real, real_embeddings, synthetic, embeddings = planted
    matches = match_rows(embeddings, synthetic.labels, build_source_index(real_embeddings, real.labels)).table
    identities = (~matches["identity_flagged"]).groupby(synthetic.table["identity"]).any()
    pass_rates = identities.groupby(identities.index.str.rstrip("0123456789")).agg(["mean", "size"])
    print(pass_rates)
    assert (pass_rates["size"] >= 100).all()
    assert pass_rates["mean"]["copy"] <= 0.01
    assert pass_rates["mean"]["other"] <= 0.10
    assert pass_rates["mean"]["stranger"] >= 0.85


def test_upright_classifier_rejects_rotated_crops(planted, runtime):
    crops, classifier = next(planted[0].crops(1)), UprightClassifier(runtime)
    assert classifier(crops).mean() >= 0.98
    assert not any(classifier(np.rot90(crops, turns, (1, 2)).copy()).any() for turns in (1, 2, 3))


def test_benchmark_overlap_with_training_data_is_detected(planted):
    real, real_embeddings, synthetic, embeddings = planted
    source, kinds = (
        build_source_index(real_embeddings, real.labels),
        synthetic.table["identity"].str.rstrip("0123456789"),
    )

    def has_overlap(rows):
        labels = pd.factorize(synthetic.labels[rows])[0]
        return measure_benchmark_overlap(embeddings[rows], labels, source)["overlaps"]

    is_nonmated, is_mated = (kinds == "stranger").to_numpy(), (kinds == "other").to_numpy()
    assert not has_overlap(is_nonmated)
    assert has_overlap(is_nonmated | (is_mated & (is_mated.cumsum() <= 30)))


def test_duplicate_identities_do_not_raise_thresholds(planted):
    real, real_embeddings, synthetic, embeddings = planted
    is_duplicate = synthetic.table["identity"].str.startswith("other").to_numpy()
    is_duplicate = is_duplicate & (is_duplicate.cumsum() <= 90)
    labels = np.unique(np.concatenate([real.labels, 1000 + synthetic.labels[is_duplicate]]), return_inverse=True)[1]
    all_embeddings = np.concatenate([real_embeddings, embeddings[is_duplicate]])
    # The same images under their true labels. A larger gallery is expected to have a higher threshold.
    names = [*real.table["identity"], *synthetic.table["identity"][is_duplicate].str.replace("other", "person")]
    clean = fit_calibration(all_embeddings, np.unique(names, return_inverse=True)[1])
    naive = np.percentile(np.where(labels[:, None] == labels, -1, all_embeddings @ all_embeddings.T).max(axis=1), 99)
    actual = fit_calibration(all_embeddings, labels)
    print(clean.get_image_threshold(99), actual.get_image_threshold(99), naive, actual.duplicate_label_count)
    assert naive > clean.get_image_threshold(99) + 0.015
    assert actual.get_image_threshold(99) <= clean.get_image_threshold(99) + 0.001
    assert actual.get_centroid_threshold(99) <= clean.get_centroid_threshold(99) + 0.001
