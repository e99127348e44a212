"""Base images, and their mated samples from PCA-FR walks and InterFaceGAN edits."""

import numpy as np
import pandas as pd
import pytest
import torch

from support import create_clustered_embeddings
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.images import decode_image
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.io.models.embedder import embed_faceset
from synthfaces.methods.samplers.direct import BaseImages
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.interfacegan.edits import (
    Direction,
    fit_normal,
    load_direction,
    orthogonalize,
    sample_interfacegan,
)
from synthfaces.methods.samplers.pca_fr import PcaFr
from synthfaces.methods.samplers.pca_fr.walks import choose_threshold, fit_principal_components, sample_pca_fr
from synthfaces.methods.samplers.rendering import IdentitySpec, Renderer


def bases(generator, locator, directory, count):
    """Sample `count` base images, and return the renderer and their face set."""
    settings = BaseImages(generator="g", method="base", count=count, realign=False)
    renderer = Renderer.from_weights(generator, settings, 0, locator)
    settings.sample(renderer, directory / "base", directory / "rejected.csv")
    return renderer, FaceSet(directory / "base")


@pytest.fixture(scope="module")
def base(small_generator, locator, tmp_path_factory):
    return bases(small_generator, locator, tmp_path_factory.mktemp("base"), 10)


def run_walks(base, dlib, directory, **overrides):
    settings = PcaFr(**{"base": "b", "method": "pca_fr", "guide": "g", "threshold": 0.97, "unit": "std"} | overrides)
    summary = sample_pca_fr(
        base[0],
        dlib,
        base[1],
        base[1],
        create_clustered_embeddings(5, 2),
        settings,
        directory / "set",
        directory / "rejected.csv",
    )
    return FaceSet(directory / "set"), summary


def test_base_image_is_reproduced_from_stored_latent_and_seed(base):
    renderer, faceset = base
    row = list(faceset.iter_rows())[3]
    z, noise = renderer.editable.sample_inputs([row["stream"]])
    ((image, _),) = renderer.render(torch.tensor([row["w"]]), noise)
    assert (len(faceset.identities), z[0].tolist()) == (10, row["z"])
    assert np.abs(np.asarray(image, int) - decode_image(row["full"])).max() <= 1


@pytest.mark.parametrize("keep", ["all", "last"])
def test_batched_walk_matches_algorithm_1(base, dlib, tmp_path, keep):
    renderer, faceset = base
    latents, step_size, expected = faceset.read_latents("w").astype(float), 0.3, {}
    components = np.linalg.svd(latents - latents.mean(axis=0))[2][:2]
    components *= np.sign([component[np.abs(component).argmax()] for component in components])[:, None]

    def embed_latent(w, row):
        ((_, crop),) = renderer.render(
            torch.tensor(w[None]).float(), renderer.editable.sample_inputs([row["stream"]])[1]
        )
        return dlib.embed_images([crop.image])[0]

    for w, row in zip(latents, faceset.iter_rows(), strict=True):
        base_embedding = embed_latent(w, row)
        for component_number, component in enumerate(components, start=1):
            step_index, accepted = 1, []
            while embed_latent(edited_latent := w + component * step_size * step_index, row) @ base_embedding >= 0.97:
                accepted.append((f"{row['identity']}/pc{component_number}+{step_index}.png", edited_latent))
                step_index += 1
            expected |= dict(accepted if keep == "all" else accepted[-1:])

    mated, _ = run_walks(base, dlib, tmp_path, step=step_size, unit="raw", keep=keep)
    actual = {
        name: w for name, w in zip(mated.table["name"], mated.read_latents("w"), strict=True) if "base.png" not in name
    }
    assert actual.keys() == expected.keys()
    assert len({name.split("+")[1] for name in expected}) > 2
    assert all(np.allclose(actual[name], expected[name], atol=1e-4) for name in expected)


def test_random_mates_are_within_threshold_of_base_image(base, dlib, tmp_path):
    mated, _ = run_walks(base, dlib, tmp_path, random_mates=4, components=[1, 2, 3, 4], step=0.25, halvings=3)
    table, embeddings = mated.table, embed_faceset(mated, dlib)
    is_base = (table["distance"] == 0).to_numpy()
    scores = (embeddings * embeddings[is_base][mated.labels]).sum(axis=1)[~is_base]
    assert list(mated.iter_encoded(is_base)) == list(base[1].iter_encoded())
    assert len(scores) == 40
    assert scores == pytest.approx(table["guide_score"][~is_base].to_numpy(), abs=1e-5)
    assert scores.min() >= 0.97
    assert np.linalg.matrix_rank(mated.read_latents("w")[1:5] - mated.read_latents("w")[0], 1e-4) == 4


def test_walk_stops_at_max_steps_in_both_directions_and_rejects_failed_first_step(base, dlib, tmp_path):
    mated, summary = run_walks(base, dlib, tmp_path / "a", components=[1], direction="both", step=0.01, max_steps=2)
    assert (summary["walks_at_step_limit"], sorted(set(mated.table["distance"].round(4)))) == (
        20,
        pytest.approx([-0.02, 0, 0.02]),
    )
    assert np.linalg.norm(np.subtract(*mated.read_latents("w")[:2])) == pytest.approx(
        0.02 * fit_principal_components(base[1].read_latents("w"), [1])[1][0], rel=1e-3
    )
    _, summary = run_walks(base, dlib, tmp_path / "b", step=50)
    assert (summary["images"], summary["rejected"]) == (10, 20)


def test_threshold_with_high_false_match_rate_is_rejected(orl_faces, dlib):
    labelled_embeddings = embed_faceset(orl_faces, dlib), orl_faces.labels
    with pytest.raises(StudyError, match=r"the threshold 0\.800 accepts 9\d\.\d% of non-mated pairs"):
        choose_threshold(PcaFr(base="b", method="pca_fr", guide="dlib"), labelled_embeddings, 0)
    assert (
        0.95
        < choose_threshold(
            PcaFr(base="b", method="pca_fr", guide="dlib", threshold_percentile=25), labelled_embeddings, 0
        )
        < 0.98
    )


def test_projection_matches_interfacegan(reference):
    reference_data = np.load(reference / "metrics/projection.npz")
    for count, expected in enumerate(reference_data["projected"], start=1):
        assert orthogonalize(reference_data["primal"], reference_data["conditions"][:count]) == pytest.approx(
            expected, abs=1e-5
        )


def test_fitted_normal_points_towards_increasing_measure():
    rng = np.random.default_rng(0)
    latents, true_normal = rng.standard_normal((4000, 16)), l2_normalize(rng.standard_normal(16))
    measure = latents @ true_normal + 0.3 * rng.standard_normal(4000)
    measure[::3] = np.nan
    assert fit_normal(latents, measure, 0.02) @ true_normal > 0.85


@pytest.mark.parametrize("space", ["w", "z"])
def test_edit_changes_attribute_and_preserves_held_attribute(reference, locator, tmp_path, space):
    renderer, faceset = bases(
        reference / "files/snapshots/unconditional-network-snapshot-000200.pkl", locator, tmp_path, 200
    )
    latents = faceset.read_latents(space)
    measures = pd.DataFrame({"yaw": latents[:, 0] + latents[:, 1], "smile": latents[:, 1]})
    settings = InterFaceGan(
        base="b",
        method="interfacegan",
        attribute="yaw",
        hold=["smile"],
        space=space,
        extremes=0.4,
        distances=[2],
        unit="raw",
    )
    sample_interfacegan(
        renderer, faceset, faceset, measures, settings, tmp_path / "d.npz", tmp_path / "set", tmp_path / "r.csv"
    )
    normal = load_direction(tmp_path / "d.npz", renderer.files, None, space).normal
    edited_latents = torch.tensor(latents + 2 * normal).float()
    assert normal[0] + normal[1] > 0.3
    assert normal @ fit_normal(latents, latents[:, 1], 0.4) == pytest.approx(0, abs=1e-5)
    assert FaceSet(tmp_path / "set").read_latents("w")[1::2] == pytest.approx(
        (
            renderer.map_latents([IdentitySpec("")] * len(edited_latents), edited_latents)
            if space == "z"
            else edited_latents
        ).numpy(),
        abs=1e-4,
    )


def test_direction_for_other_generator_or_latent_space_is_rejected(tmp_path):
    ffhq, celeba = tmp_path / "stylegan_ffhq.pth", tmp_path / "stylegan_celebahq.pth"
    ffhq.write_text("a")
    celeba.write_text("b")
    Direction(np.ones(4), "w").save(tmp_path / "fitted.npz", [ffhq])
    for name in (
        "stylegan_ffhq_pose_w_boundary",
        "stylegan_ffhq_age_c_gender_boundary",
        "pggan_celebahq_pose_boundary",
        "mine",
    ):
        np.save(tmp_path / name, np.ones((1, 4)))
    assert load_direction(tmp_path / "stylegan_ffhq_pose_w_boundary.npy", [ffhq], "stylegan", None).space == "w"
    assert load_direction(tmp_path / "stylegan_ffhq_age_c_gender_boundary.npy", [ffhq], "stylegan", None).space == "z"
    for name, generator, family, space, cause in [
        ("fitted.npz", celeba, "stylegan", None, "another generator"),
        ("fitted.npz", ffhq, "stylegan", "z", "a direction in w"),
        ("stylegan_ffhq_pose_w_boundary.npy", ffhq, "stylegan", "z", "a direction in w"),
        ("stylegan_ffhq_pose_w_boundary.npy", ffhq, None, None, "is not that"),
        ("stylegan_ffhq_pose_w_boundary.npy", celeba, "stylegan", None, "is not that"),
        ("pggan_celebahq_pose_boundary.npy", celeba, "stylegan", None, "is not that"),
        ("mine.npy", ffhq, "stylegan", "w", "does not say which generator"),
    ]:
        with pytest.raises(StudyError, match=cause):
            load_direction(tmp_path / name, [generator], family, space)
