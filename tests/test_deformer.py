"""Training, prior and sampling of the deformer generator."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import pdist

from sampling_checks import assert_sample_is_independent_of_batch
from support import TINY_RECOGNIZER, create_noise_faceset, create_training_directories
from synthfaces import error_rates
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, write_faceset
from synthfaces.core.resampling import normalize_pixels
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import compute_centroids, compute_class_means, l2_normalize
from synthfaces.io.models.embedder import embed_faceset
from synthfaces.io.models.iresnets import load_iresnet
from synthfaces.methods import Job
from synthfaces.methods.generators.codes import compute_rotation_axes, fit_prior
from synthfaces.methods.generators.deformer import DeformerShape, TrainedDeformer
from synthfaces.methods.generators.deformer.network import REACH, DeformerSynthesis
from synthfaces.methods.generators.loading import load_generator
from synthfaces.methods.recognizers import PretrainedRecognizer
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.methods.recognizers.iresnet.training import train_recognizer
from synthfaces.study.forgetting import _metadata_lists_identity
from synthfaces.study.lineage import list_involved_recognizers, trace_dataset_origin
from synthfaces.study.validation import load_study
from synthfaces.training.optimizers import Muon

RECOGNIZER_SETTINGS = TrainedRecognizer(
    train_on="x", steps=100, batch_size=20, optimiser="adamw", learning_rate=0.01, scale=16, **TINY_RECOGNIZER
)
DEFORMER_SETTINGS = {
    "resolution": 32,
    "identity_size": 12,
    "latent_size": 8,
    "width": 16,
    "latent_nats": 6,
    "steps": 200,
}


def train_small_deformer(directory, output_directory, facesets, **changes):
    """Train a deformer, and return it with the last point of its training curves."""
    settings = TrainedDeformer(train_on="x", conditioned_on="own", **DEFORMER_SETTINGS | changes)
    files = {"train_on": [faceset.directory for faceset in facesets], "conditioned_on": [directory / "recognizer"]}
    methods = {"conditioned_on": RECOGNIZER_SETTINGS}
    if settings.features_from:
        files["features_from"] = files.pop("conditioned_on")
        methods = {"conditioned_on": PretrainedRecognizer(weights="dlib"), "features_from": RECOGNIZER_SETTINGS}
    job = Job(files, {"weights": output_directory / "deformer"}, methods, device="cpu", precision="fp32")
    job.get_training_directories = lambda: create_training_directories(output_directory)
    final_metrics = settings.train(job)["curves"][-1]
    return load_generator(output_directory / "deformer").requires_grad_(False), final_metrics


@pytest.fixture(scope="module")
def model_directory(orl_faces, runtime, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("deformer")
    train_recognizer(
        [orl_faces],
        RECOGNIZER_SETTINGS,
        0,
        runtime,
        create_training_directories(model_directory),
        model_directory / "recognizer",
    )
    return model_directory


@pytest.fixture(scope="module")
def baseline(model_directory, orl_faces):
    return train_small_deformer(model_directory, model_directory, [orl_faces], identity_weight=0)


def embed_images(images, model_directory):
    return l2_normalize(load_iresnet(model_directory / "recognizer").requires_grad_(False)(images).numpy())


def sample_images(deformer, labels):
    torch.manual_seed(0)
    return deformer(torch.randn(len(labels), deformer.code_size), torch.as_tensor(labels))


def test_samples_match_class_and_intra_class_variation(baseline, model_directory, orl_faces):
    real_images = normalize_pixels(torch.from_numpy(next(orl_faces.crops(1, 32))))
    centroids, images = (
        compute_centroids(embed_images(real_images, model_directory), orl_faces.labels),
        sample_images(baseline[0], orl_faces.labels),
    )
    assert ((embed_images(images, model_directory) @ centroids.T).argmax(axis=1) == orl_faces.labels).mean() > 0.7

    def get_intra_class_std(images):
        pixels = images.flatten(1).numpy()
        return (pixels - compute_class_means(pixels, orl_faces.labels)[orl_faces.labels]).std()

    assert 0.5 < get_intra_class_std(images) / get_intra_class_std(real_images) < 1.5
    assert (images[:, 0] == images[:, 2]).all()


def test_encoder_kl_converges_to_target(baseline):
    assert baseline[1]["nats"] == pytest.approx(DEFORMER_SETTINGS["latent_nats"], rel=0.4)


def test_identity_loss_lowers_eer_of_new_identities(baseline, model_directory, orl_faces, tmp_path):
    def compute_eer(deformer):
        torch.manual_seed(0)
        prior, labels = deformer.mapping, np.arange(60).repeat(5)
        mixes = F.normalize(torch.randn(60, 10)) @ (prior.classes - prior.classes.mean(dim=0))
        codes = prior.classes.mean(dim=0) + mixes[labels] + torch.randn(300, len(prior.axes)) @ prior.axes
        return error_rates(embed_images(deformer.synthesis(codes), model_directory), labels).eer

    assert compute_eer(
        train_small_deformer(model_directory, tmp_path, [orl_faces], identity_weight=1)[0]
    ) < 0.8 * compute_eer(baseline[0])


def test_turn_and_variation_do_not_retrain(baseline, model_directory, orl_faces, tmp_path):
    (tmp_path / "checkpoints").symlink_to(model_directory / "checkpoints")
    deformer, final_metrics = train_small_deformer(
        model_directory, tmp_path, [orl_faces], identity_weight=0, turn=0, variation=0
    )
    assert final_metrics == baseline[1]
    assert not deformer.mapping.axes.any() and baseline[0].mapping.axes.any()


def test_prior_has_requested_angle_and_no_training_latent():
    torch.manual_seed(0)
    identities, residuals = torch.randn(2000, 50), 2 * torch.randn(2000, 4)
    latents = residuals + identities[:, :4] + 3
    rotation_axes = compute_rotation_axes(identities, np.arange(2000), 30)
    classes, axes = fit_prior(identities, rotation_axes, identities, latents, variation=0.5)
    codes = classes + torch.randn(2000, 54) @ axes
    assert F.cosine_similarity(codes[:, :50], identities).acos().rad2deg().mean() == pytest.approx(30, abs=1.5)
    assert (classes[:, 50:] - identities[:, :4] - 3).std() < 0.4
    assert (codes[:, 50:] - codes[:, :4]).std() == pytest.approx(1, rel=0.15)


def test_rotation_axes_follow_intra_class_covariance():
    torch.manual_seed(0)
    labels = np.arange(100).repeat(5)
    identities = torch.randn(100, 10)[labels] + F.pad(torch.randn(500, 2), [0, 8])
    variances = compute_rotation_axes(identities, labels, 30).square().sum(dim=0)
    assert variances[:2].min() > 20 * variances[2:].max()


@torch.no_grad()
def test_displacement_field_shifts_image():
    torch.manual_seed(0)
    synthesis, codes = DeformerSynthesis(DeformerShape(resolution=32, width=8), 3), torch.randn(1, 160)
    synthesis.fields.weight.zero_()
    before = synthesis(codes, synthesis.create_zero_noise())
    # Shift by three pixels to the left. The background field is scaled by 2.
    fields = synthesis.fields.bias.view(10, -1)
    fields[0], fields[5] = 3 / 16 / REACH, 3 / 32 / REACH
    after = synthesis(codes, synthesis.create_zero_noise())
    torch.testing.assert_close(after[..., :-3], before[..., 3:], atol=1e-4, rtol=0)


def test_condition_can_be_any_recognizer(baseline, model_directory, orl_faces, dlib, tmp_path):
    expected_distances = pdist(compute_class_means(embed_faceset(orl_faces, dlib), orl_faces.labels))

    def get_correlation(deformer):
        return np.corrcoef(pdist(deformer.mapping.classes[:, :12]), expected_distances)[0, 1]

    assert (
        get_correlation(train_small_deformer(model_directory, tmp_path, [orl_faces], steps=1, features_from="own")[0])
        > 0.9
        > get_correlation(baseline[0])
    )


def test_classes_come_from_first_set_even_if_unlabelled(model_directory, orl_faces, tmp_path):
    rows = [row | {"identity": row["name"]} for row in orl_faces.iter_rows(columns=["image", "name"])][:30]
    write_faceset(tmp_path / "set", rows, orl_faces.size, labelled=False)
    deformer, _ = train_small_deformer(model_directory, tmp_path, [FaceSet(tmp_path / "set"), orl_faces], steps=2)
    assert deformer.classes == FaceSet(tmp_path / "set").identities
    assert len(deformer.mapping.classes.unique(dim=0)) == 30
    assert _metadata_lists_identity(tmp_path / "deformer", orl_faces.identities[-1])


@pytest.mark.parametrize("resolution", [16, 50, 112])
def test_any_resolution_in_rgb_with_fewer_images_than_code_dimensions(resolution, model_directory, tmp_path):
    faceset = create_noise_faceset(tmp_path / "set", "aaaa")
    images = sample_images(
        train_small_deformer(model_directory, tmp_path, [faceset], resolution=resolution, steps=2, batch_size=4)[0],
        [0, 0],
    )
    assert images.shape == (2, 3, resolution, resolution) and images.isfinite().all()
    assert (images[:, 0] != images[:, 2]).any()


def test_bf16_images_match_fp32(baseline):
    with Runtime.create("cpu", "bf16").autocast():
        bf16_images = sample_images(baseline[0], range(10))
    assert 0 < (bf16_images - sample_images(baseline[0], range(10))).abs().mean() < 1 / 127.5


def test_sample_is_independent_of_batch(baseline, model_directory, locator):
    assert_sample_is_independent_of_batch(model_directory / "deformer", 10, locator)


def test_lineage_includes_training_sets_of_both_recognizers(tmp_path):
    deformer = {"method": "deformer", "train_on": ["a", "b"], "conditioned_on": "dlib", "features_from": "own"}
    config = {
        "datasets": {name: {"path": str(tmp_path)} for name in "abc"} | {"made": {"generator": "g"}},
        "generators": {"g": deformer},
        "recognizers": {"own": {"train_on": "c"}, "dlib": {"weights": "dlib"}},
    }
    assert trace_dataset_origin(load_study(config), "made").authentic == ["a", "b", "c"]
    assert sorted(list_involved_recognizers(load_study(config), "made")) == ["dlib", "own"]
    for features_from, key in ("dlib", "features_from"), (None, "conditioned_on"):
        deformer["features_from"] = features_from
        with pytest.raises(StudyError, match=f"{key}: this must be an IResNet"):
            load_study(config)


@pytest.mark.parametrize("shape", [(16, 40), (40, 16), (16, 5, 3, 3)])
def test_muon_update_is_orthogonalized_gradient(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = 1000 * torch.randn(shape)
    optimizer = Muon([weight], momentum=0.9, weight_decay=0)
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    projected_update = (
        left.T @ weight.detach().flatten(1) @ right.T / (-0.1 * max(1, len(left) / right.shape[1]) ** 0.5)
    )
    assert (
        projected_update - projected_update.diag().diag()
    ).abs().max() < 1e-3 and 0.6 < projected_update.diag().min() < projected_update.diag().max() < 1.25
