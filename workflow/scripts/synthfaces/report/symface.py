"""The SymFace paper's analyses: quality distributions, EDC curves, KL divergences, and the effects of edits."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import Summary, read_summary
from synthfaces.evaluation.distributions import (
    compute_best_pauc,
    compute_edc_curve,
    compute_pauc,
    estimate_kl_divergence,
)
from synthfaces.evaluation.intervals import JACKKNIFE_GROUPS, compute_jackknife_interval
from synthfaces.methods.samplers.direct import BaseImages
from synthfaces.methods.samplers.interfacegan import InterFaceGan
from synthfaces.methods.samplers.settings import MatedDataset
from synthfaces.study.settings import Study
from synthfaces.study.user_files import list_quality_algorithms, list_scorers

QUALITY_BIN_COUNT = 40
EDC_POINT_COUNT = 200
MAX_KL_SCORES = 1_000_000
# The minimum number of false non-matches for which a pAUC gets a confidence interval.
MIN_ERROR_COUNT = 10


def _match_mates_to_bases(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the mates whose base image is in `table`, and the rows of those base images."""
    is_base, identities = table["distance"] == 0, table["identity"]
    base_row_by_identity = dict(zip(identities[is_base], table.index[is_base], strict=True))
    base_rows = identities[~is_base].map(base_row_by_identity).dropna()
    return base_rows.index.to_numpy(), base_rows.to_numpy(np.int64)


def _infer_pair_identities(mated: pd.DataFrame) -> np.ndarray:
    """Return an identity label per mated pair, from the connected components of the graph of pairs."""
    size = 1 + int(mated[["first", "second"]].to_numpy().max())
    adjacency = coo_array((np.ones(len(mated), bool), (mated["first"], mated["second"])), (size, size))
    return pd.factorize(connected_components(adjacency, directed=False)[1][mated["first"]])[0]


def _summarise_qualities(rows: pd.DataFrame) -> Summary:
    scores = rows["score"]
    return {
        "images": len(rows),
        "mean": scores.mean(),
        "std": scores.std(),
        **dict(zip(["p5", "median", "p95"], scores.quantile([0.05, 0.5, 0.95]), strict=True)),
        "raw_mean": rows["raw"].mean(),
        "raw_std": rows["raw"].std(),
        "histogram": np.histogram(scores, QUALITY_BIN_COUNT, (0, 1))[0],
    }


@dataclass
class AnalysisInputs:
    """A study, and a function that returns the input files of each kind."""

    study: Study
    inputs: Callable[[str], list[Path]]

    def find_file(self, kind: str, *names: str) -> Path:
        """Return the input of `kind` whose last path components, without a file suffix, are `names`."""
        for path in self.inputs(kind):
            if (*path.parent.parts, path.name if path.is_dir() else path.stem)[-len(names) :] == names:
                return path
        raise LookupError(f"no input of kind '{kind}' ends with {'/'.join(names)}")

    def load_scores(self, dataset: str, judge: str, genuine: bool, columns: list[str]) -> pd.DataFrame:
        """Return `columns` of the mated (`genuine`) or non-mated comparisons of `dataset` under `judge`."""
        path = self.find_file("scores", dataset, judge)
        return pd.read_parquet(path, columns=columns, filters=[("genuine", "==", genuine)])


class MatedSetAnalysis(AnalysisInputs):
    """Measures whether the mates of a set preserve their identity, and how far an edit changes its attribute."""

    def _load_attribute(self, dataset: str, attribute: str) -> pd.Series:
        return pd.read_parquet(self.find_file("measures", dataset))[attribute]

    def summarise_mates(self, dataset: str, threshold: Summary) -> Summary:
        """Return the match rates of base-to-mate and of non-mated pairs, at a result of `find_threshold`."""
        table = FaceSet(self.find_file("facesets", dataset)).table
        pairs = self.load_scores(dataset, threshold["judge"], True, ["first", "second", "score"])
        is_base = (table["distance"] == 0).to_numpy()
        scores = pairs["score"][is_base[pairs["first"]] | is_base[pairs["second"]]]
        nonmated_scores = self.load_scores(dataset, threshold["judge"], False, ["score"])["score"]
        has_rates = len(scores) and threshold["threshold"] is not None
        return {
            "dataset": dataset,
            "judge": threshold["judge"],
            "mates": len(scores),
            "mean_score": scores.mean() if len(scores) else None,
            "matching": (scores >= threshold["threshold"]).mean() if has_rates else None,
            "strangers_matching": (nonmated_scores >= threshold["threshold"]).mean() if has_rates else None,
        }

    def summarise_edit(self, dataset: str, settings: InterFaceGan) -> Summary:
        """Return the shift of the edited attribute from base images to mates, signed by the edit's direction.

        It is measured before the quality filter, which would remove the mates with the largest shifts.
        """
        unfiltered = self.study.get_unfiltered_name(dataset)
        table = FaceSet(self.find_file("facesets", unfiltered)).table
        values = self._load_attribute(unfiltered, settings.attribute)
        base_values = self._load_attribute(self.study.get_unfiltered_name(settings.base), settings.attribute)
        mates, bases = _match_mates_to_bases(table)
        shifts = (values[mates] - values[bases].to_numpy()) * np.sign(table["distance"][mates])
        return {
            "dataset": dataset,
            "attribute": settings.attribute,
            "right_way": (shifts > 0).groupby(table["identity"][mates]).all().mean() if shifts.notna().any() else None,
            "shift": shifts.mean(),
            "shift_in_std": shifts.mean() / base_values.std(),
        }

    def summarise_targets(self, dataset: str, settings: InterFaceGan) -> Iterator[Summary]:
        """Yield, for each of `settings.targets`, how many mates reached it and with what absolute error.

        The errors are measured on the stored images. A missed target counts with the nearest value of its walk.
        """
        unfiltered = self.study.get_unfiltered_name(dataset)
        targets = FaceSet(self.find_file("facesets", unfiltered)).table["target"]
        values = self._load_attribute(unfiltered, settings.attribute)
        missed_targets = read_summary(self.find_file("made", unfiltered))["missed_targets"]
        missed = pd.DataFrame(missed_targets, columns=["target", "value"], dtype=float)
        for target in settings.targets or ():
            errors = (values[targets == target] - target).abs()
            miss_errors = (missed["value"][missed["target"] == target] - target).abs()
            yield {
                "dataset": dataset,
                "attribute": settings.attribute,
                "target": target,
                "asked": len(errors) + len(miss_errors),
                "reached": len(errors),
                "mean_error": errors.mean(),
                "max_error": errors.max(),
                "median_miss": miss_errors.dropna().median(),
            }


class SymFaceAnalysis(MatedSetAnalysis):
    """Runs all analyses of this module on the compared datasets of a study."""

    def _list_baselines(self, dataset: str) -> list[str]:
        """Return the datasets to compare `dataset` with: the reference set and, for a mated set, its base set."""
        settings = self.study.datasets[dataset]
        candidates = [self.study.reference, settings.base if isinstance(settings, MatedDataset) else None]
        return [name for name in candidates if name and name != dataset and name in self.study.compared_datasets]

    def _compute_divergences(self, samples: Mapping[str, np.ndarray], kind: str, model: str) -> Iterator[Summary]:
        for dataset, sample in samples.items():
            for baseline in self._list_baselines(dataset):
                if len(sample) and len(samples.get(baseline, ())):
                    divergence = estimate_kl_divergence(sample, samples[baseline])
                    yield {"dataset": dataset, "against": baseline, "scores": kind, "model": model, "kl": divergence}

    def load_qualities(self, algorithm: str) -> pd.DataFrame:
        """Return the scores of `algorithm` in the columns `dataset`, `row`, `raw` and `score` (scaled to [0, 1]).

        A supplied raw score is NaN if it is missing, and -inf if the algorithm failed.
        """
        raw = {
            name: np.load(
                self.find_file("qualities", name, algorithm)
                if algorithm in self.study.runnable_algorithms
                else self.find_file("supplied", algorithm) / f"{name}.npy"
            )
            for name in self.study.compared_datasets
            if algorithm in list_quality_algorithms(self.study, name)
        }
        table = pd.concat(
            pd.DataFrame({"dataset": name, "row": range(len(values)), "raw": values}) for name, values in raw.items()
        )
        scores, method = table["raw"].to_numpy(), self.study.quality.algorithms[algorithm]
        return table.assign(score=method.scale_scores(scores, raw.get(self.study.reference or "", scores)))

    def _compute_curve(self, qualities: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return compute_edc_curve(qualities, scores < np.quantile(scores, self.study.quality.starting_error))

    def compute_edc_rows(self, dataset: str, judge: str, qualities: Mapping[str, np.ndarray]) -> Iterator[Summary]:
        """Yield each algorithm's EDC curve and pAUC, with a jackknife interval over groups of identities.

        Args:
            qualities: By algorithm, the raw score of each row of `dataset`. Pairs with a NaN are omitted.
        """
        pairs = self.load_scores(dataset, judge, True, ["first", "second", "score"])
        if not len(pairs):
            return
        scores, groups = pairs["score"].to_numpy(), _infer_pair_identities(pairs) % JACKKNIFE_GROUPS
        discard_limit = self.study.quality.discard_limit
        for algorithm, image_qualities in qualities.items():
            pair_qualities = np.minimum(image_qualities[pairs["first"]], image_qualities[pairs["second"]])
            if not (is_scored := ~np.isnan(pair_qualities)).any():
                continue
            discard_fractions, error_rates = self._compute_curve(pair_qualities[is_scored], scores[is_scored])
            pauc = compute_pauc(discard_fractions, error_rates, discard_limit)
            low, high = None, None
            if error_rates[0] * is_scored.sum() >= MIN_ERROR_COUNT and len(set(groups[is_scored])) == JACKKNIFE_GROUPS:
                masks = (is_scored & (groups != group) for group in range(JACKKNIFE_GROUPS))
                curves = (self._compute_curve(pair_qualities[mask], scores[mask]) for mask in masks)
                low, high = compute_jackknife_interval(pauc, [compute_pauc(*curve, discard_limit) for curve in curves])
            grid_indices = discard_fractions.searchsorted(np.arange(EDC_POINT_COUNT) / EDC_POINT_COUNT, "right") - 1
            yield {
                "dataset": dataset,
                "algorithm": algorithm,
                "judge": judge,
                "pauc": pauc,
                "pauc_low": low,
                "pauc_high": high,
                "pauc_random": error_rates[0] * discard_limit,
                "pauc_best": compute_best_pauc(error_rates[0], discard_limit),
                "starting_error": error_rates[0],
                "discard_limit": discard_limit,
                "pairs": is_scored.sum(),
                "curve": error_rates[grid_indices],
            }

    def find_threshold(self, judge: str) -> Summary:
        """Return the threshold of `judge` at an FMR of 0.1%, and its source; both are None if there is none.

        The source is the benchmark if that has enough impostor pairs, and otherwise the reference set.
        """
        benchmark, candidates = self.study.quality.benchmark or next(iter(self.study.pair_benchmarks), None), []
        if benchmark and judge in self.study.judges:
            candidates.append((benchmark, self.find_file("verification", judge, benchmark)))
        if (reference := self.study.reference) and judge in list_scorers(self.study, reference):
            candidates.append((reference, self.find_file("separability", reference, judge)))
        for source, path in candidates:
            if (threshold := read_summary(path).get("threshold_fmr1000")) is not None:
                return {"judge": judge, "threshold": threshold, "source": source}
        return {"judge": judge, "threshold": None, "source": None}

    def run(self, output_directory: Path) -> Summary:
        """Write each algorithm's quality scores to `output_directory`, and return the rows of each analysis."""
        study, summary = self.study, dict[str, list[Summary]](quality=[], edc=[], kl=[], mates=[], edits=[])
        output_directory.mkdir(parents=True, exist_ok=True)
        qualities: dict[str, dict[str, np.ndarray]] = {name: {} for name in study.compared_datasets}
        for algorithm in study.quality.algorithms:
            table, samples = self.load_qualities(algorithm), {}
            table.to_parquet(output_directory / f"{algorithm}.parquet", index=False)
            for name, rows in table.groupby("dataset", sort=False):
                qualities[name][algorithm] = rows["raw"].to_numpy()
                if len(scored := rows[np.isfinite(rows["raw"])]):
                    summary["quality"].append({"dataset": name, "algorithm": algorithm} | _summarise_qualities(scored))
                    samples[name] = scored["raw"].to_numpy()
            summary["kl"] += self._compute_divergences(samples, "quality", algorithm)

        summary["thresholds"] = [self.find_threshold(judge) for judge in study.scorers]
        mated_sets = {name: settings for name, settings in study.datasets.items() if isinstance(settings, MatedDataset)}
        for judge, threshold in zip(study.scorers, summary["thresholds"], strict=True):
            compared = [name for name in study.compared_datasets if judge in list_scorers(study, name)]
            for kind, genuine in ("mated", True), ("non-mated", False):
                samples = {}
                for name in compared:
                    scores = self.load_scores(name, judge, genuine, ["score"])["score"].to_numpy()
                    samples[name] = scores[:: 1 + len(scores) // MAX_KL_SCORES].copy()
                summary["kl"] += self._compute_divergences(samples, kind, judge)
            for name in compared:
                if not isinstance(study.datasets[name], BaseImages):
                    summary["edc"] += self.compute_edc_rows(name, judge, qualities[name])
            summary["mates"] += [
                self.summarise_mates(name, threshold) for name in mated_sets if judge in list_scorers(study, name)
            ]

        summary["targets"] = []
        for name, settings in mated_sets.items():
            if isinstance(settings, InterFaceGan):
                summary["edits"].append(self.summarise_edit(name, settings))
                if settings.targets:
                    summary["targets"] += self.summarise_targets(name, settings)
        return summary
