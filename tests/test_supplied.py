"""Quality scores, embeddings and comparison scores that an external program supplies."""

import numpy as np
import pandas as pd
import pytest

from checkpoints import save_quality_model
from support import create_clustered_embeddings, create_noise_faceset
from synthfaces.core.errors import StudyError
from synthfaces.evaluation.distributions import compute_edc_curve
from synthfaces.evaluation.separability import measure_score_separability, measure_separability
from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.io.supplied import ExportedImages, SampleIndex, check_results_current
from synthfaces.methods.quality import OnnxQuality, QualityScores
from synthfaces.methods.quality.scoring import compute_onnx_scores
from synthfaces.methods.recognizers import EmbeddingsMatcher, ScoresMatcher
from synthfaces.methods.recognizers.supplied_scores import export_pair_list, load_scores
from synthfaces.study.validation import load_study

SCORING = ScoringSettings(bootstrap=20)
OFIQ_CSV = """Filename;UnifiedQualityScore;Sharpness;UnifiedQualityScore.scalar;Sharpness.scalar;
C:\\lab\\photos\\0\\0.png;26.390884;-3.5;79;12
C:\\lab\\photos\\0\\1.png;20.5;0;31;-1
C:\\lab\\photos\\1\\2.png;;
C:\\lab\\photos\\0\\0.png;1;1;1;1
C:\\lab\\photos\\=stray.png;25;1;70;50
"""


def create_exported_images(labels, directory="photos"):
    names = [f"{label}/{row}.png" for row, label in enumerate(labels)]
    return ExportedImages(np.arange(len(names)), names, np.array(labels), [directory], len(names))


def read_supplied_results(method, file, datasets, text=None, **settings):
    if text:
        file.write_text(text)
    sample_index = SampleIndex(datasets, file)
    method(path="-", **settings).read(file, sample_index, SCORING, 0, file.parent)
    counts = pd.DataFrame(sample_index.write_report(file.parent / "names.csv")["rows"]).sum(numeric_only=True).to_dict()
    return counts, pd.read_csv(file.parent / "names.csv").groupby("problem")["name"].agg(list).to_dict()


def read_qualities(directory, text, **settings):
    read_supplied_results(
        QualityScores, directory / "q.csv", {"real": create_exported_images([0, 0, 1, 1])}, text, **settings
    )
    return np.load(directory / "real.npy")


def test_ofiq_table_yields_unified_or_component_score(tmp_path):
    np.testing.assert_array_equal(read_qualities(tmp_path, OFIQ_CSV), [79, 31, -np.inf, np.nan])
    np.testing.assert_array_equal(
        read_qualities(tmp_path, OFIQ_CSV, column="Sharpness"), [12, -np.inf, -np.inf, np.nan]
    )


def test_unmatched_names_are_counted_and_listed(tmp_path):
    counts, names_by_problem = read_supplied_results(
        QualityScores, tmp_path / "q.csv", {"real": create_exported_images([0, 0, 1, 1])}, OFIQ_CSV
    )
    assert counts == {"used": 2, "missing": 1, "repeated": 1, "unknown": 1, "failed": 1}
    assert {problem: names[0][-7:] for problem, names in names_by_problem.items()} == {
        "missing": "1/3.png", "repeated": "0\\0.png", "unknown": "ray.png", "failed": "1\\2.png",
    }  # fmt: skip


@pytest.mark.parametrize(
    "text",
    [
        "0/0.png 0.5\n0/1.png 0.25\n",
        "My scores\n\nQ;Bild\n0,5;0.png\n0,25;1.png\n",
        ",name,q\n0,0/0.png,0.5\n1,0/1.png,2.5e-1\n",
        "\ufeffname,seconds,Score\r\n0/0.png,3,0.5\r\n0/1.png,4,0.25\r\n",
    ],
)
def test_table_dialects_are_parsed(tmp_path, text):
    assert read_qualities(tmp_path, text)[:2].tolist() == [0.5, 0.25]
    assert read_qualities(tmp_path, text, lower_is_better=True)[:2].tolist() == [-0.5, -0.25]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,a,b\n0/0.png,1,2\n", "set 'column'; the choices are a, b"),
        ("name,q\n0/0.png,good\n", "line 2: 'good' is not a number"),
        ("name,q\n0/0.png,0,53\n", "line 2: it has more fields"),
        ("name;q\n0/0.png;1,234\n0/1.png;999\n", "decimal comma or a thousands mark"),
        ("name,q\nann.jpg,1\n", "nothing in it belongs to real. It has such as 'ann.jpg'"),
        ("name,q\nann,1\n", "one column of picture names"),
    ],
)
def test_unreadable_table_reports_cause(tmp_path, text, cause):
    with pytest.raises(StudyError, match=rf"q\.csv.*{cause}"):
        read_qualities(tmp_path, text)


def test_equal_names_are_disambiguated_by_directory(tmp_path):
    datasets = {name: create_exported_images([0], f"{name}/images") for name in ("yaw", "age")}
    read_supplied_results(
        QualityScores, tmp_path / "q.csv", datasets, "release/age/images/0/0.png,1\nrelease/yaw/images/0/0.png,2\n"
    )
    assert [np.load(tmp_path / f"{name}.npy")[0] for name in datasets] == [2, 1]
    with pytest.raises(StudyError, match=r"could be age/images/0/0\.png of age or yaw"):
        read_supplied_results(QualityScores, tmp_path / "q.csv", datasets, "0/0.png,1\n")


def test_formula_like_name_is_escaped_and_round_trips(tmp_path):
    images = create_exported_images([0, 0])._replace(names=["=a/1.png", "=a/2.png"])
    export_pair_list(images, SCORING, 0, file := tmp_path / "pairs.csv")
    assert file.read_text().split()[1] == "'=a/1.png,'=a/2.png"
    assert (
        read_supplied_results(
            ScoresMatcher, file, {"real": images}, pd.read_csv(file).assign(score=1).to_csv(index=False)
        )[0]["used"]
        == 1
    )


def test_score_scaling_and_edc_curve_handle_failed_scores():
    scale_scores = QualityScores(path="-").scale_scores
    assert scale_scores(np.array([79, 31, -np.inf]), None).tolist() == [0.79, 0.31, 0]
    assert scale_scores(np.array([20.5, 25.5, 30.5]), None).tolist() == [0, 0.5, 1]
    discarded, rates = compute_edc_curve(np.array([-np.inf, -np.inf, 1, 2]), np.array([True, True, False, False]))
    assert (discarded.tolist(), rates.tolist()) == ([0, 0.5, 0.75], [0.5, 0, 0])


@pytest.fixture
def clustered_dataset(tmp_path):
    embeddings, labels = create_clustered_embeddings(9, 4, spread=1.5, size=16)
    return create_noise_faceset(tmp_path / "set", labels), create_exported_images(labels), embeddings


def compute_rates(directory, faceset):
    summary = measure_score_separability(
        faceset, *load_scores(directory / "real.npz"), SCORING, 0, directory / "scores.parquet"
    )
    return summary["eer"], summary["fmr100"], summary["icv"]


@pytest.mark.parametrize("extension", ["npz", "csv"])
def test_supplied_embeddings_in_any_order_match_direct_error_rates(tmp_path, clustered_dataset, extension):
    faceset, images, embeddings = clustered_dataset
    np.savez(tmp_path / "e.npz", names=images.names[::-1], embeddings=7 * embeddings[::-1])
    pd.DataFrame(7 * embeddings, images.names)[::-1].to_csv(tmp_path / "e.csv")
    read_supplied_results(EmbeddingsMatcher, tmp_path / f"e.{extension}", {"real": images})
    expected = measure_separability(embeddings, images.labels, SCORING, 0)
    assert expected["eer"] > 0.05
    assert compute_rates(tmp_path, faceset) == pytest.approx((expected["eer"], expected["fmr100"], expected["icv"]))


def test_failed_embedding_scores_minus_one_and_missing_embedding_is_excluded(tmp_path, clustered_dataset):
    _, images, embeddings = clustered_dataset
    embeddings[1], embeddings[2] = np.nan, 0
    np.savez(tmp_path / "e.npz", names=images.names[1:], embeddings=embeddings[1:])
    _, names_by_problem = read_supplied_results(EmbeddingsMatcher, tmp_path / "e.npz", {"real": images})
    pairs, _ = load_scores(tmp_path / "real.npz")
    assert names_by_problem == {"missing": ["0/0.png"], "failed": ["0/1.png", "0/2.png"]}
    assert (len(pairs), ((pairs.score == -1) == (pairs.first <= 2)).all()) == (35 * 34 / 2, True)


def test_embeddings_are_never_unpickled(tmp_path, clustered_dataset):
    _, images, embeddings = clustered_dataset
    np.savez(tmp_path / "e.npz", names=np.array(images.names, object), embeddings=embeddings)
    with pytest.raises(StudyError, match="names=LIST_OF_TEXT"):
        read_supplied_results(EmbeddingsMatcher, tmp_path / "e.npz", {"real": images})


def test_distances_of_exported_pairs_match_direct_error_rates(tmp_path, clustered_dataset):
    faceset, images, embeddings = clustered_dataset
    export_pair_list(images, SCORING, 0, tmp_path / "pairs.csv")
    pairs, embedding_by_name = pd.read_csv(tmp_path / "pairs.csv"), pd.DataFrame(embeddings, images.names).loc
    pairs["d"] = 500 * np.linalg.norm(
        embedding_by_name[pairs["first"]].to_numpy() - embedding_by_name[pairs["second"]].to_numpy(), axis=1
    )
    pairs, file = pairs[["second", "first", "d"]], tmp_path / "s.csv"
    with pytest.raises(StudyError, match="set lower_is_better: true"):
        read_supplied_results(ScoresMatcher, file, {"real": images}, pairs.to_csv(index=False))
    read_supplied_results(ScoresMatcher, file, {"real": images}, lower_is_better=True)
    expected = measure_separability(embeddings, images.labels, SCORING, 0)
    assert compute_rates(tmp_path, faceset) == pytest.approx((expected["eer"], expected["fmr100"], "no embeddings"))

    text = pairs[2:].to_csv(index=False) + "0/0.png,0/1.png,\n0/0.png,0/3.png,1\nx.png,0/0.png,1\n"
    counts, names_by_problem = read_supplied_results(ScoresMatcher, file, {"real": images}, text, lower_is_better=True)
    assert counts["used"] == len(pairs) - 2
    assert names_by_problem == {
        "failed": ["0/0.png 0/1.png"], "missing": ["0/0.png 0/2.png"],
        "repeated": ["0/0.png 0/3.png"], "unknown": ["x.png 0/0.png"],
    }  # fmt: skip


def test_onnx_quality_model_uses_configured_output_and_preprocessing(tmp_path, clustered_dataset, runtime):
    faceset, _, _ = clustered_dataset
    save_quality_model(model := tmp_path / "q.onnx")
    settings = OnnxQuality(weights="-", output="quality", colour="bgr", pixels="0..1")
    expected = next(faceset.crops(1))[..., 2].mean(axis=(1, 2)) / 255
    assert compute_onnx_scores(faceset, model, settings, runtime) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(StudyError, match=r"3 numbers per picture.*it has embedding, quality"):
        compute_onnx_scores(faceset, model, OnnxQuality(weights="-"), runtime)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"privacy": {"judges": "external"}},
            "privacy.judges: expected a runnable recognizer, but 'external' has only",
        ),
        ({"quality": {"algorithms": {"q": {"method": "serfiq", "recognizer": "external"}}}}, "only supplied results"),
        (
            {"quality": {"algorithms": {"q": {"method": "scores", "path": __file__, "datasets": "fake"}}}},
            "no image files",
        ),
        ({"quality": {"algorithms": {"q": {"method": "scores", "path": __file__, "datasets": "reel"}}}}, "'real'"),
    ],
)
def test_matcher_is_valid_only_as_scorer(change, cause):
    config = {
        "datasets": {"real": {"path": "orl:train"}, "fake": {"generator": "gan"}},
        "generators": {"gan": {"train_on": "real"}},
        "recognizers": {"dlib": {"weights": "dlib"}, "external": {"method": "embeddings", "path": __file__}},
        "evaluation": {"judges": ["external", "dlib"]},
    }
    assert (load_study(config).gate_judges, load_study(config).scorers) == (["dlib"], ["dlib", "external"])
    with pytest.raises(StudyError, match=cause):
        load_study(config | change)


def test_results_for_changed_release_are_rejected(tmp_path):
    file, stamp_path = tmp_path / "scores.csv", tmp_path / "stamps/scores"
    before, after = (
        {"turned": create_exported_images([0, 0])._replace(content_hash=content_hash)} for content_hash in "ab"
    )
    file.write_text("first results")
    check_results_current(file, before, stamp_path)
    for _ in range(2):
        with pytest.raises(StudyError, match=r"scores\.csv was made for other pictures: the release of turned"):
            check_results_current(file, after, stamp_path)
    check_results_current(file, before, stamp_path)
    file.write_text("new results")
    check_results_current(file, after, stamp_path)
