"""TAR at FAR, groups, IJB's templates, and benchmarks of held-out identities."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_curve

from synthfaces.alignment.importing import import_benchmark, import_dataset, import_held_out, import_templates
from synthfaces.alignment.settings import ImageSourceSettings, ImportSettings
from synthfaces.alignment.warp import TEMPLATE
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.evaluation import verification as templates
from synthfaces.evaluation.error_rates import ErrorRates, compute_true_accept_rates
from synthfaces.evaluation.verification import evaluate_verification
from synthfaces.io.models.embedder import Embedder, Recognizer
from synthfaces.io.sources.forgotten import hash_name
from synthfaces.report.pages import write_report
from synthfaces.report.results import StudyResults
from synthfaces.report.tables import build_tables
from synthfaces.study.settings import Study
from synthfaces.study.validation import load_study


def test_tar_matches_roc_curve_and_naive_bootstrap():
    rng = np.random.default_rng(0)
    genuine, impostor = rng.normal(3, 1, 1000), rng.normal(0, 1, 3000)
    rows = list(compute_true_accept_rates(ErrorRates.from_scores(genuine, impostor)))
    far, tar, _ = roc_curve(np.arange(4000) < 1000, np.concatenate([genuine, impostor]))
    assert [row["far"] for row in rows] == [0.1, 0.01, 0.001]
    assert [row["tar"] for row in rows] == pytest.approx([tar[far < row["far"]].max() for row in rows])
    bootstrap_tars = [
        1 - ErrorRates.from_scores(rng.choice(genuine, 1000), rng.choice(impostor, 3000)).compute_fnmr_at_fmr(0.01)
        for _ in range(600)
    ]
    assert [rows[1]["tar_low"], rows[1]["tar_high"]] == pytest.approx(
        np.percentile(bootstrap_tars, [2.5, 97.5]), abs=0.01
    )


@pytest.fixture
def pixel_embedder(runtime):
    """A recognizer whose embedding is the downscaled image, so that the norms differ."""
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten())
    return Embedder(Recognizer(network, 112, 48, "pixels"), runtime)


def get_output_paths(directory):
    return directory / "faces", directory / "pairs.csv", directory / "rejected.csv"


@pytest.fixture
def ijb(tmp_path):
    """Twelve templates of six identities, in loose crops with a random face offset."""
    rng, faces, points = np.random.default_rng(0), [], []
    for name in "loose_crop", "meta":
        (tmp_path / name).mkdir()
    for number, template in enumerate(rng.permutation(np.repeat(np.arange(12), 4)), start=1):
        coarse = np.random.default_rng(template // 2).uniform(60, 190, (4, 4, 3)) + rng.normal(0, 50, (4, 4, 3))
        crop, corner = coarse.clip(0, 255).astype(np.uint8).repeat(28, 0).repeat(28, 1), rng.integers(20, size=2)
        loose_crop = Image.new("RGB", (140, 150))
        loose_crop.paste(Image.fromarray(crop), tuple(corner.tolist()))
        loose_crop.save(tmp_path / f"loose_crop/{number}.jpg", "PNG")
        faces.append((f"{number}.jpg", 100 - 7 * template, rng.integers(2), rng.uniform(0.1, 1), crop))
        points.append(" ".join(map(str, [faces[-1][0], *(TEMPLATE + corner).ravel(), faces[-1][3]])))
    pairs = [(100 - 7 * a, 100 - 7 * b, int(a // 2 == b // 2)) for a in range(0, 12, 2) for b in range(1, 12, 2)]
    for name, lines in ("face_tid_mid", [face[:3] for face in faces]), ("template_pair_label", pairs):
        (tmp_path / f"meta/ijbc_{name}.txt").write_text("".join("{} {} {}\n".format(*line) for line in lines))
    (tmp_path / "meta/ijbc_name_5pts_score.txt").write_text("\r\n".join(points))
    return faces, pairs


def test_ijb_scores_match_naive_computation(ijb, tmp_path, pixel_embedder, monkeypatch):
    monkeypatch.setattr(templates, "BLOCK_SCORES", 50)
    faces, pairs = ijb
    corrupted = [face for face in faces if face[1] == pairs[0][0]] + [next(f for f in faces if f[1] == pairs[1][1])]
    for name, *_ in corrupted:
        (tmp_path / "loose_crop" / name).write_bytes(b"not an image")

    def pool_template(template):
        total = np.zeros(48)
        for medium in 0, 1:
            media_faces = [
                f for f in faces if f[1:3] == (template, medium) and f[0] not in {face[0] for face in corrupted}
            ]
            coarse = [(crop[::28, ::28] / 127.5 - 1) * score for *_, score, crop in media_faces]
            total += np.mean([(image + image[:, ::-1]).ravel() for image in coarse], axis=0) if media_faces else 0
        return total / np.linalg.norm(total)

    counts = import_templates(tmp_path, 112, 1, *get_output_paths(tmp_path))
    summary = evaluate_verification(
        FaceSet(tmp_path / "faces"), tmp_path / "pairs.csv", pixel_embedder, tmp_path / "scores.csv"
    )
    expected = np.array([-1 if a == pairs[0][0] else pool_template(a) @ pool_template(b) for a, b, _ in pairs])
    is_mated = np.array([pair[2] == 1 for pair in pairs])
    assert (counts["images"], counts["rejected"]) == (43, 5)
    assert pd.read_csv(tmp_path / "scores.csv")["score"].to_numpy() == pytest.approx(expected, abs=5e-3)
    assert [row["tar"] for row in summary["tar"]] == [
        pytest.approx((expected[is_mated] > np.sort(expected[~is_mated])[-3]).mean())
    ]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("template_pair_label", "100 93 1\n100 5 0\n", "template 5 is not in"),
        ("template_pair_label", "100,93,1\n", "each line should be 'first second same'"),
        ("template_pair_label", "100 93 1\n", "pairs with 0"),
        ("face_tid_mid", "1.jpg 100 0\n", "not list the same images"),
        ("name_5pts_score", "1.jpg 1 2\n", "each line should be 'name x0"),
    ],
)
def test_malformed_ijb_list_error_names_file(ijb, tmp_path, file, text, cause):
    (tmp_path / f"meta/ijbc_{file}.txt").write_text(text)
    with pytest.raises(StudyError, match=f"ijbc_{file}.txt.*{cause}"):
        import_templates(tmp_path, 112, 1, *get_output_paths(tmp_path))


@pytest.fixture
def crops(orl_faces, tmp_path):
    for row in orl_faces.iter_rows():
        group = "NA" if row["identity"] < "s36" else "other"
        (file := tmp_path / "crops" / group / row["name"]).parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".png").write_bytes(row["image"])
    return tmp_path / "crops"


def test_held_out_identities_are_only_in_benchmark(crops, tmp_path, locator):
    settings = ImportSettings(path="-", aligned=True, hold_out=0.7, identity_from="folder 2", check_labels=False)
    counts = import_dataset(crops, settings, locator, tmp_path / "set", tmp_path / "r.csv")
    import_held_out(crops, settings, [], locator, *get_output_paths(tmp_path))
    training_set, test_set, pairs = (
        FaceSet(tmp_path / "set"),
        FaceSet(tmp_path / "faces"),
        pd.read_csv(tmp_path / "pairs.csv"),
    )
    assert sorted(training_set.identities + test_set.identities) == [f"s{number}" for number in range(31, 41)]
    assert counts["rejected"] == 10 * len(test_set.identities)
    first, second = (test_set.labels[pairs[side]] for side in ("first", "second"))
    assert ((first == second) == pairs["same"]).all() and (pairs.groupby("fold")["same"].mean() == 0.5).all()
    assert pairs["fold"].groupby(first).nunique().max() == 1 < pairs["fold"].nunique()
    import_held_out(
        crops, settings, [hash_name(test_set.identities[0])], locator, *get_output_paths(tmp_path / "again")
    )
    assert FaceSet(tmp_path / "again/faces").identities == test_set.identities[1:]
    for change, cause in ({"hold_out": 0.01}, "need four"), ({"identity_from": "none"}, "has no labels"):
        with pytest.raises(StudyError, match=cause):
            import_held_out(crops, settings.model_copy(update=change), [], locator, *get_output_paths(tmp_path))


@pytest.mark.parametrize(
    ("benchmark", "cause"),
    [
        ({"held_out_of": "reel"}, "did you mean 'real'"),
        ({"held_out_of": "whole"}, "'whole' sets nobody aside"),
        ({"held_out_of": "real", "path": "orl:test"}, "takes its dataset's photos"),
        ({"held_out_of": "real", "pairs": "orl:pairs"}, "pairs: this has no effect"),
        ({"path": "orl:test"}, "For IJB, set protocol: ijb"),
    ],
)
def test_invalid_benchmark_config_is_rejected(benchmark, cause):
    datasets = {"real": {"path": "orl:train", "hold_out": 0.2}, "whole": {"path": "orl:train"}}
    assert load_study({"datasets": datasets, "benchmarks": {"b": {"held_out_of": "real"}}}).pair_benchmarks == ["b"]
    with pytest.raises(StudyError, match=cause):
        load_study({"datasets": datasets, "benchmarks": {"b": benchmark}})


def test_group_rates_from_single_pair_list(crops, tmp_path, locator, pixel_embedder):
    names = sorted(file.relative_to(crops).as_posix() for file in crops.rglob("*.png"))
    pairs = [
        (names[row], names[other], int(row // 10 == other // 10)) for row in range(88) for other in (row + 1, row + 12)
    ]
    (tmp_path / "list.txt").write_text("".join("{} {} {}\n".format(*pair) for pair in pairs))
    import_benchmark(
        crops,
        tmp_path / "list.txt",
        ImageSourceSettings(path="-", aligned=True),
        locator,
        *get_output_paths(tmp_path),
        "folder 1",
    )
    summary = evaluate_verification(
        FaceSet(tmp_path / "faces"), tmp_path / "pairs.csv", pixel_embedder, tmp_path / "scores.csv"
    )
    correct = pd.read_csv(tmp_path / "scores.csv")["correct"].to_numpy()
    assert [row["group"] for row in summary["groups"]] == ["NA", "other"]
    for row in summary["groups"]:
        in_group = np.array([a.startswith(row["group"]) and b.startswith(row["group"]) for a, b, _ in pairs])
        genuine = np.array([is_mated == 1 for *_, is_mated in pairs])
        expected = in_group.sum(), correct[in_group].mean(), 1 - correct[in_group & genuine].mean()
        assert (row["pairs"], row["accuracy"], row["fnmr"]) == pytest.approx(expected)


def test_report_shows_average_group_spread_and_tar(tmp_path):
    accuracies = {"lfw": 0.99, "cfp": 0.95, "a": 0.9, "b": 0.8, "c": 0.7}
    benchmarks = {name: {"path": "-"} | ({"part_of": "rfw"} if len(name) == 1 else {}) for name in accuracies}
    benchmarks["ijbc"] = {"path": "-", "protocol": "ijb"}
    study = Study(recognizers={"r": {"weights": "dlib"}}, benchmarks=benchmarks)
    for name in benchmarks:
        tar = [{"far": 1e-4 if name == "ijbc" else 0.1, "tar": 0.9612, "tar_low": 0.95, "tar_high": 0.97}]
        result = {"name": "r", "benchmark": name, "accuracy": accuracies.get(name), "tar": tar, "groups": []}
        (tmp_path / name).write_text(json.dumps(result | dict.fromkeys(["std", "pairs", "fnmr", "fmr"], 0)))
    names_by_kind = {"verification": study.pair_benchmarks, "acceptance": benchmarks}
    results = StudyResults(study, lambda kind: [tmp_path / name for name in names_by_kind.get(kind, [])])
    tables = build_tables(results)
    assert tables["averages"].iloc[0].tolist() == ["r", "lfw + cfp", pytest.approx(0.97)]
    assert tables["group_spread"].iloc[0].tolist() == pytest.approx(["r", "rfw", 3, 0.8, 0.1, 0.7, "c", 0.7, 3])
    write_report(results, tmp_path, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(
        text in page for text in ("1 in 10,000", "96.12%", "97.00%", "The average is over lfw, cfp", "<td>3.00</td>")
    )
