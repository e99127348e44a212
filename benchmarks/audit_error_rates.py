"""Measures the audit's false alarm rate on clean sets, and its detection rate for one real identity, by source size.

The identities are split in two by a digest of their name. The null model's constants come from the tuning half
(`--fit`), and the rates from the other. Sizes beyond the real data are simulated from a generalised Pareto tail.
"""

import argparse
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.stats import genpareto

from synthfaces.core.hashing import hash_value
from synthfaces.core.images import decode_image
from synthfaces.core.runtime import Runtime
from synthfaces.evaluation.embeddings import compute_centroids, group_rows_by_label
from synthfaces.evaluation.neighbours import Gallery
from synthfaces.io.models.embedder import Embedder
from synthfaces.privacy.calibration import fit_calibration
from synthfaces.privacy.matching import AuditedFaces, SourceIndex, find_matches, get_likely_threshold, has_excess
from synthfaces.privacy.null_model import (
    NEIGHBOUR_SAMPLE_SIZE,
    PRIOR_SLOPE,
    SLOPE_MARGIN,
    TAIL_START_RATE,
    BulkDistribution,
    embed_non_faces,
    fit_bulk,
    fit_null_model,
    fit_tail,
    to_fisher,
)

SOURCE_SIZES = 10, 30, 100, 1000
NONMATED_COUNT = 400
PERCENTILE = 99
# Images per identity: in the source and in the audited set, for ordinary identities and for the planted one.
SOURCE_IMAGES, NONMATED_IMAGES = 5, 15
PLANTED_SOURCE_IMAGES, PLANTED_IMAGES = 3, 5
SIMULATED_IMAGES, SIMULATED_IDENTITIES, SIMULATED_TAIL_RATE = 500_000, 10_000, 1e-3
# LFW has some identities, and some twins, under two names. From this cosine under `--label-judge`, one is dropped.
DUPLICATE_SCORE = 0.65
ResultRow = dict[str, object]


@dataclass
class Population:
    """One judge's unit embeddings of a labelled dataset, float32 (N, D)."""

    embeddings: np.ndarray
    # Each identity's rows.
    identities: list[np.ndarray]
    non_face_centroid: list[float] = field(default_factory=list)

    def stack_groups(self, groups: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the embeddings of `groups` of rows, and a label for each group."""
        return self.embeddings[np.concatenate(groups)], np.repeat(np.arange(len(groups)), list(map(len, groups)))

    def get_nonmated_scores(self, of_centroids: bool = False) -> np.ndarray:
        """Return the scores of all non-mated image pairs, or of centroids with non-mated images."""
        embeddings, labels = self.stack_groups(self.identities)
        if not of_centroids:
            return (embeddings @ embeddings.T)[labels[:, None] < labels]
        multi_image_labels = np.flatnonzero(np.bincount(labels) > 1)
        return (compute_centroids(embeddings, labels)[multi_image_labels] @ embeddings.T)[
            multi_image_labels[:, None] != labels
        ]


def load_judge(judge: str) -> Embedder:
    """Load `judge`, which is "dlib" or the path of a weights file."""
    return Embedder(judge if judge == "dlib" else Path(judge), Runtime.create(threads=torch.get_num_threads()))


def embed_files(files: list[Path], judge: str, cache_directory: Path) -> np.ndarray:
    """Embed the aligned crops in `files`, or load their embeddings from `cache_directory`."""
    path = cache_directory / f"{hash_value([judge, list(map(str, files))])}.npy"
    if not path.exists():
        np.save(path, load_judge(judge).embed_images([decode_image(file.read_bytes()) for file in files]))
    return np.load(path)


def find_duplicate_labels(embeddings: np.ndarray, labels: np.ndarray) -> set[int]:
    """Return the label with fewer images from each pair of labels that reaches `DUPLICATE_SCORE`."""
    scores, nearest = Gallery(embeddings, labels).find_nearest(embeddings, labels)
    sizes, is_duplicate = np.bincount(labels), scores >= DUPLICATE_SCORE
    pairs = zip(labels[is_duplicate], labels[nearest[is_duplicate]], strict=True)
    return {min(pair, key=lambda label: (sizes[label], label)) for pair in pairs}


def audit_groups(
    population: Population, source: SourceIndex, groups: Sequence[np.ndarray]
) -> tuple[bool, pd.DataFrame]:
    """Audit the identities whose rows are `groups`. Return whether any is reported as real, and one row for each."""
    embeddings, labels = population.stack_groups(groups)
    matches = find_matches(AuditedFaces.from_rows(embeddings, labels), source, PERCENTILE)
    table = matches.table.assign(likely=matches.is_likely)
    identities = table.groupby(labels)[["likely", "identity_flagged"]].any().assign(size=np.bincount(labels))
    return matches.has_real_identities, identities


def run_draw(population: Population, source_size: int, nonmated_count: int, rng: np.random.Generator) -> ResultRow:
    """Audit a random non-mated set, then the same set with one source identity planted in it.

    A source of at most 100 identities prefers those with three or more images.
    """
    pool = [rng.permutation(population.identities[index]) for index in rng.permutation(len(population.identities))]
    planted = pool.pop(next(i for i, rows in enumerate(pool) if len(rows) >= PLANTED_SOURCE_IMAGES + PLANTED_IMAGES))
    is_largest = source_size + nonmated_count >= len(pool)
    if source_size <= 100:
        pool.sort(key=lambda rows: len(rows) < 3)
    source_groups = [rows if is_largest else rows[:SOURCE_IMAGES] for rows in pool[: source_size - 1]]
    unused = pool[source_size - 1 :]
    nonmated_groups = [unused[index][:NONMATED_IMAGES] for index in rng.permutation(len(unused))[:nonmated_count]]
    embeddings, labels = population.stack_groups([*source_groups, planted[:PLANTED_SOURCE_IMAGES]])
    null_model = replace(fit_null_model(embeddings, labels), non_face_centroid=population.non_face_centroid)
    source = SourceIndex(embeddings, np.ones(len(labels), bool), fit_calibration(embeddings, labels), null_model)
    accused, identities = audit_groups(population, source, nonmated_groups)
    _, with_planted = audit_groups(population, source, [*nonmated_groups, planted[-PLANTED_IMAGES:]])
    row: ResultRow = {"source_images": len(labels), "images": identities["size"].sum(), "accused": accused}
    row |= {"found": with_planted["likely"].iloc[-1], "planted_withheld": with_planted["identity_flagged"].iloc[-1]}
    for size in 3, NONMATED_IMAGES:
        flagged = identities["identity_flagged"][identities["size"] == size]
        row |= {f"withheld_{size}": flagged.sum(), f"nonmated_{size}": len(flagged)}
    return row


def measure_real(population: Population, source_size: int, nonmated_count: int, draw_count: int) -> ResultRow:
    """Count the false alarms and detections in `draw_count` draws from real embeddings."""
    rng = np.random.default_rng(source_size)
    totals = pd.DataFrame([run_draw(population, source_size, nonmated_count, rng) for _ in range(draw_count)]).sum()
    return {
        "source_identities": source_size,
        **{key: round(totals[key] / draw_count) for key in ("source_images", "images")},
        **{key: int(totals[key]) for key in ("accused", "found", "planted_withheld")},
        **{
            f"withheld_{size}": totals[f"withheld_{size}"] / (totals[f"nonmated_{size}"] or np.nan)
            for size in (3, NONMATED_IMAGES)
        },
    }


@dataclass
class ParetoTail:
    """A generalised Pareto tail, fitted by maximum likelihood with a free shape, independently of the null model."""

    bulk: BulkDistribution
    start: float
    shape: float
    scale: float

    @classmethod
    def fit(cls, scores: np.ndarray) -> "ParetoTail":
        """Fit to the highest `SIMULATED_TAIL_RATE` of the non-mated `scores`."""
        bulk, start = fit_bulk(scores), np.quantile(scores, 1 - SIMULATED_TAIL_RATE)
        assert bulk is not None
        shape, _, scale = genpareto.fit(to_fisher(scores[scores > start]) - to_fisher(start), floc=0)
        return cls(bulk, float(to_fisher(start)), shape, scale)

    def draw_maxima(self, pair_count: int, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `size` maxima of `pair_count` independent non-mated scores each."""
        rates = rng.exponential(size=size) / pair_count / SIMULATED_TAIL_RATE
        return np.tanh(self.start + genpareto.isf(rates, self.shape, scale=self.scale))


def measure_simulated(population: Population, draw_count: int) -> ResultRow:
    """Count the false alarms and detections with simulated non-mated scores and real mated scores.

    The source and the audited set each have `SIMULATED_IDENTITIES` identities.
    """
    rng, count = np.random.default_rng(0), SIMULATED_IMAGES
    images, centroids = (ParetoTail.fit(population.get_nonmated_scores(of_centroids)) for of_centroids in (False, True))
    prior = replace(
        fit_null_model(*population.stack_groups(population.identities)),
        slope=PRIOR_SLOPE,
        identity_count=SIMULATED_IDENTITIES,
        image_count=count,
    )
    candidates = [rows for rows in population.identities if len(rows) >= PLANTED_SOURCE_IMAGES + PLANTED_IMAGES]
    accused = detected = withheld = 0
    for _ in range(draw_count):
        source_scores = images.draw_maxima(count, count, rng)
        model = fit_tail(prior, source_scores[:NEIGHBOUR_SAMPLE_SIZE], np.arange(NEIGHBOUR_SAMPLE_SIZE))
        image_threshold = get_likely_threshold(model, count, count, images.bulk)
        centroid_threshold = get_likely_threshold(model, SIMULATED_IDENTITIES, count, centroids.bulk)
        scores = images.draw_maxima(count, count, rng)
        centroid_scores = centroids.draw_maxima(count, SIMULATED_IDENTITIES, rng)
        threshold = centroids.bulk.to_score(images.bulk.to_deviation(np.percentile(source_scores, PERCENTILE)))
        excess = has_excess(int((centroid_scores >= threshold).sum()), SIMULATED_IDENTITIES, 0.01, SIMULATED_IDENTITIES)
        accused += bool(excess or scores.max() >= image_threshold or centroid_scores.max() >= centroid_threshold)
        identity_embeddings = population.embeddings[rng.permutation(candidates[rng.integers(len(candidates))])]
        enrolled, planted = identity_embeddings[:-PLANTED_IMAGES], identity_embeddings[-PLANTED_IMAGES:]
        centroid_score = (enrolled @ compute_centroids(planted, np.zeros(PLANTED_IMAGES, np.int64))[0]).max()
        detected += bool((enrolled @ planted.T).max() >= image_threshold or centroid_score >= centroid_threshold)
        withheld += bool(centroid_score >= threshold)
    sizes = {"source_identities": SIMULATED_IDENTITIES, "source_images": count, "images": count}
    return sizes | {"accused": accused, "found": detected, "planted_withheld": withheld, "shape": images.shape}


def fit_constants(population: Population) -> ResultRow:
    """Estimate the null model's tail start and slope directly, and the slope as `fit_null_model` fits it."""
    scores = population.get_nonmated_scores()
    bulk = fit_bulk(scores)
    assert bulk is not None
    start, end = (bulk.to_deviation(np.quantile(scores, 1 - rate)) for rate in (TAIL_START_RATE, 1e-5))
    fitted_slope = fit_null_model(*population.stack_groups(population.identities)).slope - SLOPE_MARGIN
    return {"tail_start": start, "slope": (end - start) / np.log(TAIL_START_RATE / 1e-5), "fitted_slope": fitted_slope}


def measure_judge(population: Population, is_tuning: np.ndarray, options: argparse.Namespace) -> Iterator[ResultRow]:
    """Yield one judge's result rows. `is_tuning` masks the identities of the tuning half."""
    tuning, report = (
        replace(population, identities=[population.identities[index] for index in np.flatnonzero(mask)])
        for mask in (is_tuning, ~is_tuning)
    )
    if options.fit:
        yield fit_constants(tuning)
        return
    for size in SOURCE_SIZES:
        if size + NONMATED_COUNT < len(report.identities):
            yield {"data": "report half"} | measure_real(report, size, NONMATED_COUNT, options.draws)
    half = len(population.identities) // 2
    yield {"data": "all, split in two"} | measure_real(population, half, half, options.draws)
    yield {"data": "simulated"} | measure_simulated(report, options.draws)


def main() -> None:
    """Print one table of error rates per judge."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, help="aligned crops, in one directory per identity at any depth")
    parser.add_argument("judges", nargs="+", help="dlib, or files of weights")
    parser.add_argument("--label-judge", help="a judge that finds one identity under two labels; LFW needs one")
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--fit", action="store_true", help="only fit the null model's constants on the tuning half")
    parser.add_argument("--cache", type=Path, required=True, help="a private directory for the embeddings")
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    files = sorted(options.crops.rglob("*.jpg"))
    labels, names = pd.factorize(np.array([file.parent.relative_to(options.crops).as_posix() for file in files]))
    duplicates: set[int] = set()
    if options.label_judge:
        duplicates = find_duplicate_labels(embed_files(files, options.label_judge, options.cache), labels)
    retained_labels = [label for label in range(len(names)) if label not in duplicates]
    print(f"{len(retained_labels):,} identities, without {len(duplicates)} duplicate labels")
    is_tuning = np.array([zlib.crc32(names[label].encode()) % 2 == 0 for label in retained_labels])
    rows = group_rows_by_label(labels)
    for judge in options.judges:
        centroid = embed_non_faces(lambda row: files[row].read_bytes(), len(files), load_judge(judge).embed_images)
        identities = [rows[label] for label in retained_labels]
        population = Population(embed_files(files, judge, options.cache), identities, centroid.tolist())
        table = pd.DataFrame(measure_judge(population, is_tuning, options))
        print(f"\n{Path(judge).name}, {options.draws} draws\n{table.round(3).to_string(index=False)}", flush=True)


if __name__ == "__main__":
    main()
