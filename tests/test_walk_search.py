"""The strided search for the end of a latent walk, against the linear search of the SymFace paper's Algorithm 1."""

import numpy as np
import pytest

from synthfaces.methods.samplers.pca_fr.walks import choose_next_step, get_last_accepted_step

THRESHOLD, MAX_STEPS = 0.8, 100


def run_strided_search(curve, margin):
    """Return the last accepted step, and the number of steps that were evaluated."""
    scores = {}
    while step := choose_next_step(scores, THRESHOLD, margin, MAX_STEPS):
        assert step not in scores
        scores[step] = curve[step]
    return get_last_accepted_step(scores, THRESHOLD, margin), len(scores)


def run_linear_search(curve):
    return next((step - 1 for step in range(1, MAX_STEPS + 1) if curve[step] < THRESHOLD), MAX_STEPS)


def generate_score_curves(jitter):
    rng = np.random.default_rng(0)
    for length in np.geomspace(0.3, 300, 400):
        angle_fraction = (np.arange(MAX_STEPS + 1) / length) ** rng.uniform(0.5, 1.5) + jitter * rng.standard_normal(
            MAX_STEPS + 1
        )
        yield np.cos((angle_fraction * np.arccos(THRESHOLD)).clip(0, 3))


def test_strided_search_matches_linear_search_with_fewer_evaluations():
    expected, actual = (
        np.array([run_linear_search(curve) for curve in generate_score_curves(0.02)]),
        np.array([run_strided_search(curve, 0.15) for curve in generate_score_curves(0.02)]),
    )
    assert {0, 1, MAX_STEPS} <= set(expected)
    assert (actual[:, 0] == expected).all()
    assert actual[:, 1].sum() < expected.sum() / 3


def test_margin_of_one_skips_no_step_on_noisy_curves():
    assert all(
        run_strided_search(curve, 1) == (run_linear_search(curve), min(MAX_STEPS, run_linear_search(curve) + 1))
        for curve in generate_score_curves(0.5)
    )


@pytest.mark.parametrize("first_faceless_step", [1, 5, 9, 40])
def test_walk_ends_before_first_step_without_face(first_faceless_step):
    assert (
        run_strided_search(np.where(np.arange(MAX_STEPS + 1) < first_faceless_step, 0.99, -1), 0.15)[0]
        == first_faceless_step - 1
    )
