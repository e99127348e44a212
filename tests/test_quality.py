"""Quality algorithms, EDC curves, image measures and the quality filter."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from scipy.special import expit

from checkpoints import save_blueness_model
from support import TINY_RECOGNIZER, create_clustered_embeddings, create_noise_faceset
from synthfaces.alignment.locator import Face
from synthfaces.core.errors import StudyError
from synthfaces.core.images import decode_image, encode_png
from synthfaces.core.resampling import normalize_pixels
from synthfaces.evaluation.distributions import (
    compute_best_pauc,
    compute_edc_curve,
    compute_pauc,
    estimate_kl_divergence,
)
from synthfaces.evaluation.estimators import C3ae
from synthfaces.evaluation.filtering import apply_filter, compute_group_rates, find_failures
from synthfaces.evaluation.measures import (
    FRONTAL,
    LEVEL_NOSE_DROP,
    MEASURES,
    NOSE_DEPTH,
    OFIQ_TEMPLATE,
    estimate_landmark_pose,
    measure_faceset,
    measure_geometry,
    measure_illumination,
)
from synthfaces.evaluation.separability import measure_separability
from synthfaces.evaluation.settings import FilterLimits
from synthfaces.io.models.preprocessing import Preprocessing
from synthfaces.io.sources.files import Source, SourceFile
from synthfaces.methods.quality import SerFiq
from synthfaces.methods.quality.scoring import FaceQnetV1, SerFiqScorer, compute_robustness
from synthfaces.networks.iresnet import IResNet
from synthfaces.networks.shapes import IResNetShape
from synthfaces.study.settings import EvaluationSettings
from test_metrics import load_reference_cases


def test_serfiq_matches_reference(reference):
    expected = np.load(reference / "metrics/serfiq.npz")
    raw = compute_robustness(torch.from_numpy(expected["embeddings"])).numpy()
    assert raw == pytest.approx(expected["raw_score"], abs=1e-5)
    assert expit(130 * (raw - 0.88)) == pytest.approx(expected["scaled_score"], abs=1e-5)


def test_serfiq_matches_full_forward_passes_and_is_batch_independent(runtime, tmp_path):
    network = IResNet(IResNetShape(**TINY_RECOGNIZER)).eval()
    network.save(tmp_path / "model")
    crops = torch.from_numpy(np.random.default_rng(0).integers(256, size=(9, 32, 32, 3), dtype=np.uint8))
    scorer = SerFiqScorer(tmp_path / "model", Preprocessing(), 100, 0, runtime)
    embeddings = []
    for mask in scorer.masks:
        network.dropout.forward = mask.mul
        embeddings.append(network(normalize_pixels(crops)).detach())
    assert (scorer.masks == 0).float().mean() == pytest.approx(0.4, abs=0.02)
    assert scorer.score(crops).numpy() == pytest.approx(
        compute_robustness(torch.stack(embeddings, dim=1)).numpy(), abs=1e-5
    )
    reloaded = SerFiqScorer(tmp_path / "model", Preprocessing(), 100, 0, runtime)
    assert reloaded.score(crops[8:]).numpy() == pytest.approx(scorer.score(crops)[8:].numpy(), abs=1e-6)

    torch.save(network.state_dict(), tmp_path / "model.pt")
    with pytest.raises(StudyError, match="trained with dropout"):
        SerFiqScorer(tmp_path / "model.pt", Preprocessing(), 100, 0, runtime)


@pytest.mark.parametrize("median", [0.55, 0.88])
def test_serfiq_scaling_adapts_to_reference_scores(median):
    raw = np.random.default_rng(0).normal(median, 0.004, 5000)
    assert np.percentile(SerFiq(recognizer="any").scale_scores(raw, raw), [5, 50, 95]) == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.02
    )


def test_edc_matches_reference(reference):
    for case, arrays in load_reference_cases(reference, "edc"):
        errors = (arrays["scores"] < case["threshold"]) == (case["error"] == "FNMR")
        discarded, rates = compute_edc_curve(arrays["qualities"].min(axis=1), errors)
        assert discarded == pytest.approx(arrays["discard_fractions"][:-1], abs=1e-9)
        assert rates == pytest.approx(arrays["error_fractions"][:-1], abs=1e-9)
        assert [compute_pauc(discarded, rates, limit) for limit in case["discard_limits"]] == pytest.approx(
            case["pauc"], abs=1e-9
        )
        assert [compute_best_pauc(rates[0], limit) for limit in case["discard_limits"]] == pytest.approx(
            case["area_under_theoretical_best"], abs=1e-9
        )


def test_kl_divergence_matches_closed_forms_and_is_finite():
    rng, sample_count = np.random.default_rng(0), 400_000
    for mean, std in (0, 1), (1, 1), (0.5, 0.5), (0, 1.3):
        expected = -np.log(std) + (std**2 + mean**2 - 1) / 2
        samples = rng.normal(mean, std, sample_count), rng.standard_normal(sample_count // 2)
        assert estimate_kl_divergence(*samples) == pytest.approx(expected, rel=0.04, abs=0.001)
    samples = rng.exponential(0.5, sample_count), rng.exponential(1, sample_count)
    assert estimate_kl_divergence(*samples) == pytest.approx(np.log(2) - 0.5, rel=0.02)
    assert 2 < estimate_kl_divergence(rng.random(500), 5 + rng.random(500)) < 10
    assert estimate_kl_divergence(np.ones(50), np.ones(70)) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("angles", [(0, 0, 0), (25, 0, 0), (0, 15, 0), (0, 0, -10), (-15, -8, 0)])
def test_landmark_pose_recovers_head_rotation(angles):
    landmarks_3d = np.column_stack([FRONTAL, np.zeros(5)])
    landmarks_3d[2] = [0, LEVEL_NOSE_DROP, NOSE_DEPTH]
    landmarks = 100 * Rotation.from_euler("yxz", angles, degrees=True).apply(landmarks_3d)[:, :2] + 300
    assert estimate_landmark_pose(landmarks) == pytest.approx(angles, abs=2.5)
    assert measure_geometry(landmarks, angles[0], 400)["relative_eye_distance"] == pytest.approx(0.25, rel=0.01)


def test_illumination_uses_linear_luminance_and_compares_cheeks():
    pixels = np.full((400, 400, 3), 188, np.uint8)
    uniform = measure_illumination(Image.fromarray(pixels), OFIQ_TEMPLATE + 80)
    pixels[:, :200] = 90
    side_lit = measure_illumination(Image.fromarray(pixels), OFIQ_TEMPLATE + 80)
    assert [uniform[key] for key in ("luminance", "uniformity", "illumination")] == pytest.approx(
        [0.503, 1, 0], abs=0.001
    )
    assert (side_lit["uniformity"], round(side_lit["illumination"], 1)) == (0, 0.7)


def test_faceqnet_input_is_face_box_in_bgr(runtime, tmp_path):
    save_blueness_model(tmp_path / "model.h5")
    image = Image.new("RGB", (90, 90))
    image.paste((10, 20, 204), (30, 30, 60, 60))
    faces = [(image, Face(None, np.array([30, 30, 60, 60]), 1.0))]
    assert FaceQnetV1(tmp_path / "model.h5", runtime)(faces) == pytest.approx([0.8], abs=1e-4)


def test_filter_reports_all_reasons_and_unchecked_criteria(tmp_path):
    faceset = create_noise_faceset(tmp_path / "whole", "abcd")
    passing = dict.fromkeys(MEASURES, 0.5) | {"eye_distance": 120, "illumination": 0, "age": np.nan}
    measures = faceset.table.join(
        pd.DataFrame([passing, passing | {"yaw": -21, "eye_distance": 89}, passing | {"yaw": 7}, {}])
    )
    import_summary = {"rejected": 1, "reasons": {"does not decode": 1}}
    outputs = tmp_path / "verdicts.csv", tmp_path / "set", tmp_path / "rejected.csv"
    summary = apply_filter(faceset, import_summary, measures, FilterLimits(), False, *outputs)
    funnel = {step["criterion"]: (step["status"], step["failed"], step["remaining"]) for step in summary["funnel"]}
    assert (summary["images"], summary["rejected"]) == (2, 3)
    assert (funnel["yaw"], funnel["age"]) == (("checked", 1, 2), ("not checked", None, 2))
    reasons = pd.read_csv(tmp_path / "verdicts.csv")["reasons"].fillna("")
    assert reasons.tolist() == ["", "eye_distance; yaw", "", "no face to measure"]
    assert find_failures(measures, FilterLimits(preset="icao"), False)["yaw"].tolist() == [False, True, True, False]


def test_group_rates_reflect_rejections_and_errors(tmp_path):
    embeddings, labels = create_clustered_embeddings(40, 6, np.repeat([0.4, 1.6], 120)[:, None])
    passed = np.arange(240) % 6 > (labels >= 20) - 1
    unfiltered, reasons = pd.DataFrame({"identity": labels.astype(str)}), np.where(passed, None, "luminance")
    measure_separability(embeddings[passed], labels[passed], EvaluationSettings(bootstrap=20), 0, tmp_path / "scores")
    (tmp_path / "groups.csv").write_text("identity,group\n" + "".join(f"{i},{'ab'[i // 20]}\n" for i in range(40)))
    group_a, group_b = compute_group_rates(
        tmp_path / "groups.csv", unfiltered, pd.DataFrame({"reasons": reasons}), {"judge": tmp_path / "scores"}
    )
    assert (group_a["rejected"], group_b["rejected"], group_b["rejected_for_light"]) == pytest.approx((0, 1 / 6, 1 / 6))
    assert group_a["fnmr"] < 0.01 < 0.3 < group_b["fnmr"]


@pytest.fixture(scope="module")
def london(shared, locator, runtime, tmp_path_factory):
    """The London set's labels, and a function that measures its images after an optional transform."""
    labels = pd.read_csv(shared / "faces/london/labels.csv")
    age_model = C3ae(shared / "models/c3ae_imdb_v89.h5", runtime)

    def measure_images(paths, transform=None):
        def read_image(path):
            data = (shared / "faces/london/images" / path).read_bytes()
            return encode_png(transform(decode_image(data))) if transform else data

        faceset = create_noise_faceset(tmp_path_factory.mktemp("london"), range(len(paths)))
        files = [
            SourceFile(name, None, partial(read_image, path))
            for name, path in zip(faceset.table["name"], paths, strict=True)
        ]
        return measure_faceset(faceset, Source(files), locator, age=age_model)

    return labels, measure_images


def test_age_smile_and_default_filter_on_london(london):
    labels, measure_images = london
    measures, neutral = measure_images(labels["path"]), labels["expression"] == "neutral"
    age_error = (measures["age"] - labels["age"])[neutral].abs().mean()
    smiles = labels.assign(smile=measures["smile"]).pivot(index="person", columns="expression", values="smile")
    default_failures = pd.DataFrame(find_failures(measures, FilterLimits(), True))[neutral]
    icao_failures = pd.DataFrame(find_failures(measures, FilterLimits(preset="icao"), True))[neutral]
    print(
        age_error,
        (smiles["smiling"] > smiles["neutral"]).mean(),
        default_failures.sum().to_dict(),
        (~default_failures.any(axis=1)).mean(),
    )
    print(
        icao_failures.sum().to_dict(),
        (~icao_failures.any(axis=1)).mean(),
        measures[neutral].describe(percentiles=[0.02, 0.1, 0.5, 0.98]).to_string(),
    )
    assert age_error <= 4.5
    assert (smiles["smiling"] > smiles["neutral"]).mean() >= 0.95
    assert (~default_failures.any(axis=1)).mean() >= 0.9


def apply_linear_gain(image, gain):
    return Image.fromarray((np.asarray(image) * gain ** (1 / 2.2)).clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("transform", "criterion"),
    [
        (lambda image: image.reduce(2), "eye_distance"),
        (partial(apply_linear_gain, gain=0.06), "luminance"),
        (partial(apply_linear_gain, gain=np.interp(np.arange(675), [260, 415], [0.2, 1.2])[:, None]), "illumination"),
    ],
)
def test_degraded_images_fail_expected_criterion(london, transform, criterion):
    labels, measure_images = london
    measures = measure_images(labels["path"][::8], transform)
    print(measures[criterion].describe())
    assert find_failures(measures, FilterLimits(), True)[criterion].mean() >= 0.95
