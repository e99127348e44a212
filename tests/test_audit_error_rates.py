"""Both error rates of the audit on LFW's embeddings, with fewer draws than benchmarks/audit_error_rates.py makes."""

import numpy as np
import pandas as pd
import pytest

from audit_error_rates import Population, audit_groups, embed_files, find_duplicate_labels, measure_real
from support import build_source_index
from synthfaces.evaluation.embeddings import group_rows_by_label

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def populations(shared, tmp_path_factory):
    files, cache = sorted((shared / "faces/lfw_color").rglob("*.jpg")), tmp_path_factory.mktemp("embeddings")
    labels = pd.factorize(np.array([str(file.parent) for file in files]))[0]
    duplicates = find_duplicate_labels(embed_files(files, str(shared / "models/edgeface_s_gamma_05.pt"), cache), labels)
    identities = [rows for label, rows in enumerate(group_rows_by_label(labels)) if label not in duplicates]
    judges = {"dlib": "dlib", "edgeface": str(shared / "models/edgeface_xs.safetensors")}
    return {name: Population(embed_files(files, judge, cache), identities) for name, judge in judges.items()}


@pytest.mark.parametrize("judge", ["dlib", "edgeface"])
def test_disjoint_halves_of_lfw_raise_no_false_alarm(populations, judge):
    half = len(populations[judge].identities) // 2
    assert measure_real(populations[judge], half, half, draw_count=3)["accused"] == 0


@pytest.mark.parametrize("source_size", [10, 30])
def test_one_identity_of_small_source_is_detected_among_400(populations, source_size):
    rates = measure_real(populations["edgeface"], source_size, 400, draw_count=40)
    assert (rates["accused"], rates["found"] >= 38) == (0, True)


def test_hardest_images_of_four_identities_are_detected(populations):
    population = populations["edgeface"]
    enrolled = [rows for rows in population.identities if len(rows) >= 10][:30]
    source = build_source_index(*population.stack_groups([rows[:5] for rows in enrolled]))

    def select_hardest(rows):
        scores = (population.embeddings[rows[5:]] @ population.embeddings[rows[:5]].T).max(axis=1)
        return np.sort(scores)[:5].mean(), rows[5:][scores.argsort()[:5]]

    planted = [rows for _, rows in sorted(map(select_hardest, enrolled), key=lambda item: item[0])[:4]]
    nonmated = [rows for rows in population.identities if len(rows) < 10][:300]
    accused, identities = audit_groups(population, source, [*nonmated, *planted])
    assert accused
    assert np.flatnonzero(identities["likely"]).tolist() == [300, 301, 302, 303]
