"""Studies over several seeds: repeated parts, paired intervals, realism metrics and the LFW split."""

import io
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from scipy.spatial.distance import cdist
from torchvision.models import resnet18

from support import create_clustered_embeddings, create_noise_faceset, run_snakemake
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.evaluation import realism
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.evaluation.estimators import ResNetFeatureExtractor
from synthfaces.evaluation.intervals import compute_wilson_interval, estimate_crossed_mean
from synthfaces.evaluation.realism import measure_realism
from synthfaces.io.sources.datasets import open_source
from synthfaces.io.sources.pairs import read_pairs
from synthfaces.study.lineage import trace_dataset_origin
from synthfaces.study.repeats import get_seed
from synthfaces.study.settings import Study
from synthfaces.study.user_files import resolve_config_path
from synthfaces.study.validation import load_study

STUDY = {
    "seed": 4,
    "repeats": 2,
    "datasets": {
        "real": {"path": "orl:train"},
        "theirs": {"path": "orl:test", "derived_from": "real"},
        "clean": {"gated": "theirs"},
        "fresh": {"generator": "gan", "method": "new_identities", "identities": 5, "guide": "own"},
        "passed": {"gated": "fresh"},
    },
    "generators": {"gan": {"train_on": "real", "id3": "own"}},
    "recognizers": {"dlib": {"weights": "dlib"}, "own": {"train_on": "real"}, "both": {"train_on": ["passed", "real"]}},
    "evaluation": {"judges": "dlib"},
    "privacy": {"allow_unchecked": "fresh"},
}


def test_repeats_duplicate_seeded_parts_and_share_imported_ones():
    study = load_study(STUDY)
    assert list(study.datasets)[5:] == ["fresh.seed5", "passed.seed5"]
    assert list(study.recognizers)[3:] == ["own.seed5", "both.seed5"]
    assert study.recognizers["both.seed5"].train_on == ["passed.seed5", "real"]
    assert (study.generators["gan.seed5"].id3, study.get_guide("fresh.seed5")) == ("own.seed5", "own.seed5")
    assert [get_seed(study, name) for name in ("gan", "gan.seed5", "fresh.seed5@unfiltered")] == [4, 5, 5]
    assert (trace_dataset_origin(study, "passed.seed5").authentic, study.baseline) == (["real"], "own")
    assert study.allows_unchecked("passed.seed5")
    assert Study(**study.model_dump(mode="json")).datasets.keys() == study.datasets.keys()


def test_seed_suffix_in_name_is_rejected_only_with_repeats():
    config = STUDY | {"recognizers": STUDY["recognizers"] | {"mine.seed9": {"train_on": "real"}}}
    assert get_seed(load_study(config | {"repeats": 1}), "mine.seed9") == 4
    with pytest.raises(StudyError, match=r"recognizers\.mine\.seed9: with repeats"):
        load_study(config)


def test_single_seed_interval_matches_student_t():
    values = np.random.default_rng(0).random((1, 30))
    assert estimate_crossed_mean(values)[1:] == pytest.approx(
        tuple(stats.ttest_1samp(values[0], 0).confidence_interval())
    )
    assert estimate_crossed_mean(np.ones((3, 9))) == (1, 1, 1)


@pytest.mark.parametrize("seed_std", [0, 0.03, 0.3])
def test_crossed_mean_interval_has_nominal_coverage(seed_std):
    rng = np.random.default_rng(0)
    studies = (rng.normal(0, 1, 600) + rng.normal(0, seed_std, (3, 1)) + rng.normal(0, 1, (3, 600)) for _ in range(800))
    assert 0.89 < np.mean([low < 0 < high for _, low, high in map(estimate_crossed_mean, studies)]) < 0.985


def test_kid_precision_and_recall_match_definitions(monkeypatch):
    monkeypatch.setattr(realism, "BLOCK_SIZE", 16)
    rng = np.random.default_rng(0)
    real, narrow = rng.standard_normal((90, 4)), 0.3 * rng.standard_normal((70, 4))
    kernels = [(x @ y.T / 4 + 1) ** 3 for x, y in ((real, real), (narrow, narrow), (real, narrow))]
    within = sum(k[~np.eye(len(k), dtype=bool)].mean() for k in kernels[:2])
    assert realism.compute_kid(real, narrow, np.arange(90), np.arange(70)).mean == pytest.approx(
        within - 2 * kernels[2].mean()
    )
    recall = (cdist(real, narrow) <= np.sort(cdist(narrow, narrow))[:, 3]).any(axis=1).mean()
    assert (
        realism.compute_manifold_coverage(real, narrow)
        == recall
        < 0.2
        < 0.9
        < realism.compute_manifold_coverage(narrow, real)
    )


def test_kid_is_unbiased_with_few_identities():
    rng, labels = np.random.default_rng(0), np.arange(6).repeat(10)
    samples = rng.standard_normal((300, 2, 6, 32))[:, :, labels] + 0.3 * rng.standard_normal((300, 2, 60, 32))

    def compute_mean_kid(labels):
        return np.mean([realism.compute_kid(*sample, labels, labels).mean for sample in samples])

    assert abs(compute_mean_kid(labels)) < 0.05 < 1 < compute_mean_kid(np.arange(60))


def test_kid_interval_has_nominal_coverage():
    rng, labels = np.random.default_rng(0), np.arange(40).repeat(2)
    samples = rng.standard_normal((150, 2, 40, 8))[:, :, labels] + 0.3 * rng.standard_normal((150, 2, 80, 8))
    values, lows, highs = np.array(
        [realism.compute_kid(real, other + 0.6, labels, labels) for real, other in samples]
    ).T
    assert 0.88 < np.mean((lows < values.mean()) & (values.mean() < highs)) < 0.995


def test_proportion_interval_matches_wilson():
    for success_count in 0, 7, 40:
        assert compute_wilson_interval(success_count / 40, 40) == pytest.approx(
            stats.binomtest(success_count, 40).proportion_ci(method="wilson")
        )


def test_judge_recall_is_high_for_real_set_and_low_for_narrow_set(tmp_path):
    embeddings, labels = create_clustered_embeddings(160, 6, spread=0.2, size=16)
    features = {"real": embeddings, "narrow": l2_normalize(0.2 * embeddings + embeddings[0]), "few": embeddings[:120]}
    facesets = {name: create_noise_faceset(tmp_path / name, labels[: len(rows)]) for name, rows in features.items()}

    def measure_sets(by_judge):
        return measure_realism(facesets, "real", lambda name, mask: features[name][mask], 1000, 0, by_judge)

    real, narrow, few = measure_sets(by_judge=True)
    assert narrow["recall"] < 0.1 < 0.7 < min(real["precision"], real["recall"])
    assert ("kid" in few, "recall" in few) == (True, False)
    assert measure_sets(by_judge=False)[0]["recall"] < 0.1


def test_coverage_sample_sizes_are_equal_with_odd_identity_count(tmp_path):
    embeddings, labels = create_clustered_embeddings(81, 2)
    facesets = {name: create_noise_faceset(tmp_path / name, labels) for name in ("real", "fake")}
    rows = measure_realism(facesets, "real", lambda _, mask: embeddings[mask], 1000, 0, by_judge=True)
    assert [row["coverage_sample"] for row in rows] == [40, 40]


def test_kid_is_omitted_for_single_identity(orl_faces, tmp_path):
    facesets = {"real": orl_faces, "one": create_noise_faceset(tmp_path / "one", [0] * 20)}
    rng = np.random.default_rng(0)
    real, one = measure_realism(facesets, "real", lambda _, mask: rng.standard_normal((mask.sum(), 4)), 1000, 0)
    assert ("kid" in real, "kid" in one) == (True, False)


def test_collapsed_set_is_detected_and_has_low_recall(orl_faces, dlib, tmp_path):
    rows = list(orl_faces.iter_rows())
    write_faceset(
        tmp_path / "collapsed", (row | {"image": rows[n // 10 * 10]["image"]} for n, row in enumerate(rows)), 112
    )
    facesets = {"real": orl_faces, "same": orl_faces, "collapsed": FaceSet(tmp_path / "collapsed")}
    facesets |= {
        "noise": create_noise_faceset(tmp_path / "noise", range(50)),
        "empty": create_noise_faceset(tmp_path / "empty", []),
    }
    real_embeddings, noise_embeddings = (
        dlib(np.concatenate(list(facesets[name].crops(1)))) for name in ("real", "noise")
    )
    embeddings = {"real": real_embeddings, "same": real_embeddings, "noise": noise_embeddings}
    embeddings["collapsed"] = real_embeddings[np.arange(len(rows)) // 10 * 10]
    _, same, collapsed, noise = measure_realism(facesets, "real", lambda name, mask: embeddings[name][mask], 1000, 0)
    assert (same["collapsed_identities"], collapsed["collapsed_identities"], same["variation"]) == (0, 1, 1)
    assert collapsed["recall"] < 0.3 < 0.7 < same["recall"]
    assert (noise["precision"], noise["sample"], "variation" in noise) == (0, 50, False)
    assert noise["kid"] > 2 * same["kid"]


def test_image_features_match_resnet_penultimate_layer(orl_faces, runtime, tmp_path):
    network = resnet18().eval()
    torch.save(network.state_dict(), tmp_path / "resnet.pth")
    features = ResNetFeatureExtractor(tmp_path / "resnet.pth", runtime)([orl_faces.read_image(0)])
    pixels = (next(orl_faces.crops(1))[:1] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        expected = network(torch.tensor(pixels).float().permute(0, 3, 1, 2))
        assert torch.allclose(network.fc(torch.from_numpy(features)), expected, atol=1e-4)
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(StudyError, match=r"other\.pth is not a ResNet"):
        ResNetFeatureExtractor(tmp_path / "other.pth", runtime)


def test_lfw_split_has_disjoint_identities(tmp_path):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8), "red").save(buffer, "JPEG")
    counts = {f"{name}_{fold}": n for fold in range(10) for name, n in {"Ann": 22, "Bo": 2, "Cy": 3, "Di": 5}.items()}
    with tarfile.open(tmp_path / "lfw.tgz", "w:gz") as archive:
        for name, number in ((name, number + 1) for name, count in counts.items() for number in range(count)):
            entry = tarfile.TarInfo(f"lfw/{name}/{name}_{number:04d}.jpg")
            entry.size = buffer.tell()
            archive.addfile(entry, io.BytesIO(buffer.getvalue()))
    (tmp_path / "all.txt").write_text("10\t1\n" + "".join(f"Ann_{n}\t1\t22\nBo_{n}\t2\tCy_{n}\t1\n" for n in range(10)))
    targets = map(resolve_config_path, ["lfw:train", "lfw:more"])
    run_snakemake(tmp_path, *targets, config={"lfw": {"archive": "lfw.tgz", "pairs": "all.txt"}})
    lfw_directory = tmp_path / "results/private/lfw"
    train_counts = {
        directory.name: len(list(directory.iterdir())) for directory in (lfw_directory / "train").glob("*_?")
    }
    assert train_counts == {f"{name}_{fold}": n for fold in range(6) for name, n in (("Ann", 20), ("Cy", 3))}
    protocol = read_pairs(lfw_directory / "pairs.txt", open_source(lfw_directory / "test").files)
    assert [pair.second.identity for pair in protocol.pairs] == ["Ann_6", "Cy_6", "Ann_7", "Cy_7"]
    assert Image.open(lfw_directory / "test/Ann_6/Ann_6_0022.png").mode == "L"
    # Bo has too few images to train on, and Di is in no pair.
    more = {directory.name: len(list(directory.iterdir())) for directory in (lfw_directory / "more").glob("*_?")}
    assert more == {f"Bo_{fold}": 2 for fold in range(6)} | {f"Di_{fold}": 5 for fold in range(10)}
