"""Edits with attribute targets, distinct base images, and the metadata of mated releases."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from support import create_clustered_embeddings, create_noise_faceset
from synthfaces.core import chunks
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.images import decode_image
from synthfaces.evaluation.measures import MEASURES
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.pairs import read_pairs
from synthfaces.methods.samplers import mates as mate_selection
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.interfacegan.edits import TargetSearch, sample_interfacegan
from synthfaces.privacy.release import build_image_metadata, summarise_demographics, write_release
from synthfaces.privacy.settings import ReleaseSettings
from synthfaces.study.lineage import list_independent_judges
from synthfaces.study.validation import load_study
from test_mates import bases


def run_search(measure, target, slope=5):
    search = TargetSearch(target, 1, slope, 12, {0.0: measure(0)})
    while len(search.values) <= 12 and (distance := search.propose_distance()) is not None:
        search.values[distance] = measure(distance)
    return search


@pytest.mark.parametrize("target", [-30, 4, 15])
@pytest.mark.parametrize("slope", [5, -1, 30])
def test_search_converges_on_nonlinear_measure_from_inaccurate_slope(target, slope):
    search = run_search(lambda distance: 4 + 45 * np.tanh(np.sign(slope) * distance / 6), target, slope)
    assert search.has_converged and search.best_distance != 0
    assert search.values[search.best_distance] == pytest.approx(target, abs=1)


def test_search_stops_at_limit_and_backtracks_on_nan():
    flat = run_search(lambda distance: distance, 30)
    assert (flat.has_converged, flat.best_distance) == (False, 12)
    assert run_search(lambda distance: 10 * distance if distance < 3.2 else np.nan, 30).has_converged
    assert run_search(lambda distance: np.nan, 30).best_distance is None


def test_mates_reach_target_and_missed_targets_are_reported(reference, locator, tmp_path, monkeypatch):
    def measure_images(images):
        return pd.DataFrame({"yaw": [np.asarray(image)[..., 0].mean() for image in images]})

    monkeypatch.setattr(chunks, "CHUNK_IMAGES", 8)
    generator = reference / "files/snapshots/unconditional-network-snapshot-000200.pkl"
    renderer, base = bases(generator, locator, tmp_path, 60)
    measures = measure_images(list(map(decode_image, base.iter_encoded(column="full"))))
    reachable_target, tolerance = round(measures["yaw"].median(), 1), measures["yaw"].std() / 10
    settings = InterFaceGan(
        base="b", attribute="yaw", targets=[reachable_target, 300], tolerance=tolerance, extremes=0.4
    )
    outputs, rows = (tmp_path / name for name in ("d.npz", "set", "r.csv")), np.arange(1, 60, 10)
    summary = sample_interfacegan(
        renderer, base, base, measures, settings, *outputs, base_rows=rows, measure=measure_images
    )
    mated = FaceSet(tmp_path / "set")
    is_mate = mated.table["distance"] != 0
    assert mated.identities == [base.identities[row] for row in rows]
    assert mated.table["target"][is_mate].tolist() == [reachable_target] * 6
    assert (
        measure_images(list(map(decode_image, mated.iter_encoded(column="full"))))["yaw"][is_mate] - reachable_target
    ).abs().max() <= tolerance
    assert [(target, value <= 255) for target, value in summary["missed_targets"]] == [(300, True)] * 6


def test_distinct_base_images_match_naive_search(monkeypatch):
    monkeypatch.setattr(mate_selection, "BLOCK_SIZE", 16)
    embeddings, expected = np.random.default_rng(0).permutation(create_clustered_embeddings(30, 4, 0.8, 16)[0]), []
    threshold = mate_selection.estimate_nonmated_threshold(create_clustered_embeddings(40, 3, size=16), 0.01, 0)
    for row, embedding in enumerate(embeddings):
        expected += [row] * all(embedding @ embeddings[other] < threshold for other in expected)
    assert 20 < len(expected) < 80
    assert mate_selection.select_distinct_rows(embeddings, threshold, None).tolist() == expected
    assert mate_selection.select_distinct_rows(embeddings, threshold, 20).tolist() == expected[:20]
    with pytest.raises(StudyError, match="too few to set apart_fmr"):
        mate_selection.estimate_nonmated_threshold(create_clustered_embeddings(4, 3), 0.01, 0)


def test_targets_disable_attribute_limit_and_apart_judge_is_not_independent():
    edit = {"base": "base", "attribute": "yaw"}
    config = {
        "datasets": {
            "real": {"path": "orl:train"},
            "base": {"generator": "gan", "count": 9, "filter": "default"},
            "turned": edit | {"targets": [30], "apart": "dlib"},
            "moved": edit,
        },
        "generators": {"gan": {"train_on": "real"}},
        "recognizers": {"dlib": {"weights": "dlib"}},
        "evaluation": {"judges": "dlib"},
    }
    study = load_study(config)
    assert (study.get_limits("turned").yaw, study.get_limits("turned").pitch, study.get_limits("moved").yaw) == (
        None,
        20,
        20,
    )
    assert [list_independent_judges(study, name) for name in ("turned", "moved")] == [[], ["dlib"]]
    config["datasets"]["turned"]["distances"] = [1]
    with pytest.raises(StudyError, match="distances or targets, not both"):
        load_study(config)


def write_mated_release(directory, mates):
    """Release all but the first identity. `mates` has, per identity, the distance of each edit by its name."""
    labels = [(f"Ann{index}", *mate) for index, edits in enumerate(mates) for mate in {"base": 0, **edits}.items()]
    rows = [
        row | {"name": f"{identity}/{label}.png", "distance": distance, "parent": "Ann"}
        for row, (identity, label, distance) in zip(
            create_noise_faceset(directory / "noise", [item[0] for item in labels]).iter_rows(), labels, strict=True
        )
    ]
    write_faceset(directory / "set", rows, 16, [pa.field("distance", pa.float32()), pa.field("parent", pa.string())])
    faceset = FaceSet(directory / "set")
    measures = faceset.table.assign(**dict.fromkeys(MEASURES, 10 * faceset.table["distance"]))[::-1]
    image_metadata = build_image_metadata(faceset, measures, {"q": np.arange(len(rows)) / 100})
    settings = ReleaseSettings(formats=["parquet", "verification"])
    write_release(faceset, faceset.labels > 0, settings, 0, 1, directory / "out", image_metadata)
    return faceset, pd.read_csv(directory / "out/metadata.csv", dtype={"identity": str})


def test_image_number_denotes_same_edit_in_every_identity(tmp_path):
    all_edits = {"yaw+2": 2, "yaw-10": -10, "yaw-2": -2}
    faceset, metadata = write_mated_release(
        tmp_path, [all_edits, all_edits, {"yaw+2": 2}, all_edits, {"yaw-2": -2, "yaw+2": 2}]
    )
    directory = tmp_path / "out"
    assert metadata.groupby(metadata["file_name"].str[-5])["size"].agg(set).tolist() == [{0}, {-10}, {-2}, {2}]
    assert metadata["file_name"].is_monotonic_increasing and (metadata["yaw"] == 10 * metadata["size"]).all()
    assert set(zip(metadata["role"], metadata["edit"].fillna(""), strict=True)) == {("base", ""), ("mate", "yaw")}
    row_by_image = {image: row for row, image in enumerate(faceset.iter_encoded())}
    rows = [row_by_image[(directory / name).read_bytes()] for name in metadata["file_name"]]
    assert (metadata["quality_q"] * 100).round().tolist() == rows
    packed = FaceSet(directory / "parquet").table
    pd.testing.assert_frame_equal(packed.drop(columns="name"), metadata.drop(columns="file_name"), check_dtype=False)
    assert "Ann" not in (directory / "metadata.csv").read_text() + packed.to_csv()
    assert len(read_pairs(directory / "pairs.txt", open_source(directory / "images").files).pairs) >= 8


def test_walk_image_numbers_do_not_depend_on_walk_length(tmp_path):
    _, metadata = write_mated_release(
        tmp_path, [{}, {"pc2+3": 0.6, "pc1+9": 1.8}, {"pc2+5": 1}, {"pc1-4": -0.8, "pc1+1": 0.2}]
    )
    kinds = metadata["edit"].fillna("base") + np.where(metadata["size"] < 0, "-", "+")
    assert kinds.groupby(metadata["file_name"].str[-5]).agg(set).tolist() == [{"base+"}, {"pc1-"}, {"pc1+"}, {"pc2+"}]


def test_demographics_count_each_identity_once():
    identities, ages = pd.Series(list("aaabbc")), pd.Series([20, 29, 50, 61, 70, np.nan])
    rows = summarise_demographics(identities, ages, pd.Series(["x", "x", "x", "x", "x", None, "withheld"]))
    assert [tuple(row.values()) for row in rows] == [
        ("age", "18 to 29", 1, 3), ("age", "60 or more", 1, 2), ("age", "unknown", 1, 1),
        ("group", "x", 2, 5), ("group", "unknown", 1, 1),
    ]  # fmt: skip
    assert summarise_demographics(identities, ages * np.nan, None) == []
