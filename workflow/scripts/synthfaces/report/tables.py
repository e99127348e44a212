"""The CSV tables of a study. Rates and accuracies are fractions, not percentages."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from synthfaces.core.tables import Summary, write_csv
from synthfaces.methods.generators.stylegan import TrainedGenerator
from synthfaces.methods.recognizers.iresnet import TrainedRecognizer
from synthfaces.report.results import (
    DATASET_METRICS,
    StudyResults,
    average_benchmarks,
    compare_datasets,
    compare_recognizers,
    compute_group_spreads,
    is_trained_on_dataset,
    list_group_results,
    list_sharing_verdicts,
)
from synthfaces.study.lineage import ConfigNode, get_class_source, list_ancestors, list_involved_recognizers
from synthfaces.study.provenance import get_feature_space_name


def _build_table(rows: Iterable[Summary], columns: str) -> pd.DataFrame:
    """Return a table with exactly the space-separated `columns`. A key that a row lacks becomes NaN."""
    return pd.DataFrame(list(rows), columns=columns.split())


def _flatten_rows(summaries: Iterable[Summary], key: str = "rows") -> list[Summary]:
    """Return the rows nested under `key`, each merged with the fields of its summary."""
    return [summary | row for summary in summaries for row in summary[key]]


def _get_interval_columns(*keys: str) -> str:
    return " ".join(f"{key}_low {key}_high" for key in keys)


def _build_verification_table(results: StudyResults) -> pd.DataFrame:
    rows = []
    for result in results.find_summaries("verification"):
        settings = results.study.recognizers[result["name"]]
        row = result | {"recognizer": result["name"], "trained_on": "pretrained"}
        if isinstance(settings, TrainedRecognizer):
            datasets = [results.find_summary("datasets", dataset=name) for name in settings.train_on]
            row |= {
                "trained_on": " + ".join(settings.train_on),
                "images": sum(dataset["images"] for dataset in datasets),
                "identities": sum(dataset["identities"] for dataset in datasets),
                "augmented": settings.augment_operations > 0,
            }
        rows.append(row)
    columns = "recognizer benchmark accuracy std pairs folds threshold_fmr1000 trained_on images identities augmented"
    return _build_table(rows, columns).astype({"images": "Int64", "identities": "Int64"})


def _build_leakage_table(results: StudyResults) -> pd.DataFrame:
    """Return one row per dataset and judge. An unsearched dataset has a row too, so it is not mistaken for a pass."""
    rows = []
    for gate in results.find_summaries("gates"):
        for audit in results.find_summaries("audits", dataset=gate["dataset"]) or [{"judge": None}]:
            selected = audit["judge"] in list_involved_recognizers(results.study, gate["dataset"]) or bool(
                audit.get("same_model_as")
            )
            independent = audit["judge"] in gate["independent_judges"]
            rows.append(gate | audit | {"judge_selected_it": selected, "independent": independent})
    return _build_table(
        rows,
        "dataset judge flagged_images flagged_identities scaled_overlap scaled_overlap_identities status reason "
        "identities passed_identities threshold centre_threshold power judge_selected_it gallery_images "
        "near_own_class duplicate_labels mislabelled_photos repeated_photos independent stranger_rate excess remaining "
        "copies not_upright too_poor source_pictures unsearched_pictures unsearched_people outcome "
        "chance_flagged_identities scaled_overlap_limit likely_threshold detection_power unreliable_labels "
        "additional_faces unsearched_files unsearched_own_files",
    )


def _add_face_rate(dataset: Summary) -> Summary:
    return dataset | {
        "face_rate": dataset["first_faces"] / dataset["first_draws"] if dataset.get("first_draws") else None
    }


def _get_filter_steps(results: StudyResults) -> Iterable[Summary]:
    for dataset in results.find_summaries("datasets"):
        if "funnel" in dataset:
            start = {"criterion": "before the filter", "remaining": dataset["unfiltered"]}
            yield from (step | {"dataset": dataset["dataset"]} for step in [start, *dataset["funnel"]])


def get_bns_weights(results: StudyResults, recognizer: str) -> list[float]:
    """Return the BNS loss weight of each IDnet generator among the ancestors of `recognizer`."""
    study = results.study
    ancestors = list_ancestors(study, ConfigNode("recognizers", recognizer))
    generators = [study.generators[node.name] for node in ancestors if node.section == "generators"]
    return [
        generator.identity.bns_weight
        for generator in generators
        if isinstance(generator, TrainedGenerator) and generator.id3
    ]


def _build_ablation_table(results: StudyResults, verification: pd.DataFrame) -> pd.DataFrame:
    weights = [
        ", ".join(f"{weight:g}" for weight in get_bns_weights(results, name)) for name in verification["recognizer"]
    ]
    table = verification.assign(bns_weight=weights)[
        ["recognizer", "trained_on", "bns_weight", "benchmark", "accuracy", "std"]
    ]
    return table[table["bns_weight"] != ""]


def build_tables(results: StudyResults) -> dict[str, pd.DataFrame]:
    """Return every table by file stem. A table without data has its columns and no rows."""
    datasets, resemblance = results.find_summaries("datasets"), results.find_summaries("resemblance")
    rejected = [
        {"source": summary.get("dataset") or summary["benchmark"], "kind": kind, "reason": reason, "images": count}
        for kind in ("dataset", "benchmark")
        for summary in results.find_summaries(f"{kind}s")
        for reason, count in summary["reasons"].items()
    ]
    intervals = _get_interval_columns("eer", "fmr100", "fmr1000", "icv")

    def get_quality_rows(kind: str) -> list[Summary]:
        return [
            row | {"own_training_photos": is_trained_on_dataset(results.study, row["algorithm"], row["dataset"])}
            for row in results.find_symface_rows(kind)
        ]

    return {
        "sharing": _build_table(
            list_sharing_verdicts(results),
            "dataset may_be_shared status identities images passed_identities passed_images files remaining "
            "copies likely_matches possible_matches chance_matches possible_excess reason outcome remedy "
            "chance_withheld unsearched_own_files",
        ),
        "datasets": _build_table(
            map(_add_face_rate, datasets), "dataset identities images rejected face_rate identity_from"
        ).astype({"identities": "Int64"}),
        "rejected": _build_table(rejected, "source kind reason images"),
        "names": _build_table(
            _flatten_rows(results.find_summaries("names")),
            "section name dataset used missing repeated unknown failed",
        ),
        "separability": _build_table(
            results.find_summaries("separability"),
            f"dataset judge eer fmr100 fmr1000 icv {intervals} genuine_scores impostor_scores",
        ),
        "link": _build_table(
            (
                link | {"source": get_class_source(results.study, link["dataset"])}
                for link in results.find_summaries("links")
            ),
            "dataset judge source authentic_mean synthetic_mean",
        ),
        "verification": (verification := _build_verification_table(results)),
        "ablation": _build_ablation_table(results, verification),
        "averages": _build_table(average_benchmarks(results), "recognizer benchmarks accuracy"),
        "tar": _build_table(
            (row | {"recognizer": row["name"]} for row in _flatten_rows(results.find_summaries("acceptance"), "tar")),
            "recognizer benchmark far tar tar_low tar_high",
        ),
        "benchmark_groups": _build_table(
            list_group_results(results), "recognizer benchmark group pairs accuracy fnmr fmr"
        ),
        "group_spread": _build_table(
            compute_group_spreads(results),
            "recognizer benchmark groups mean std mean_less_std worst_group worst error_ratio",
        ),
        "comparison": _build_table(
            compare_recognizers(results),
            "recognizer benchmark trained_on seeds accuracy accuracy_low accuracy_high "
            "baseline difference difference_low difference_high",
        ),
        "side_by_side": _build_table(compare_datasets(results), " ".join(["dataset", "seeds", *DATASET_METRICS])),
        "realism": _build_table(
            (row | {"features": get_feature_space_name(results.study)} for row in results.realism),
            "dataset features kid precision recall sample variation collapsed_identities coverage_sample "
            + _get_interval_columns("kid", "precision", "recall"),
        ).astype({"sample": "Int64", "coverage_sample": "Int64"}),
        "leakage": _build_leakage_table(results),
        "selection": _build_table(
            (
                row["selection"] | {"dataset": row["dataset"], "guide": results.study.get_guide(row["dataset"])}
                for row in datasets
                if "selection" in row
            ),
            "dataset guide requested kept candidates near_real near_kept too_few_images "
            "unselected_flagged_images unselected_scaled_overlap shortfall",
        ),
        "unseen": _build_table(
            (row for row in resemblance if "nearer_training" in row),
            "dataset judge nearer_training chance_low chance_high people photos_each",
        ),
        "parents": _build_table(
            (row for row in resemblance if "parent_score" in row),
            "dataset judge parent_share parent_score parent_score_max any_class_score look_alike_score",
        ),
        "filtering": _build_table(_get_filter_steps(results), "dataset criterion status failed remaining").astype(
            {"failed": "Int64"}
        ),
        "groups": _build_table(
            _flatten_rows(results.find_summaries("groups")),
            "dataset group images rejected rejected_for_light judge fnmr fmr",
        ),
        "quality": _build_table(
            get_quality_rows("quality"),
            "dataset algorithm images mean std p5 median p95 raw_mean raw_std own_training_photos",
        ),
        "edc": _build_table(
            get_quality_rows("edc"),
            "dataset algorithm judge pauc pauc_random pauc_best starting_error discard_limit pairs "
            "pauc_low pauc_high own_training_photos",
        ),
        "kl": _build_table(results.find_symface_rows("kl"), "dataset against scores model kl"),
        "mates": _build_table(
            results.find_symface_rows("mates"), "dataset judge mates mean_score matching strangers_matching"
        ),
        "edits": _build_table(results.find_symface_rows("edits"), "dataset attribute right_way shift shift_in_std"),
        "targets": _build_table(
            results.find_symface_rows("targets"),
            "dataset attribute target asked reached mean_error max_error median_miss",
        ),
        **{
            f"metric-{name}": pd.DataFrame(
                _flatten_rows(results.find_summaries("metrics", metric=f"metrics/{name}")),
                columns=["dataset", "judge", *metric.columns],
            )
            for name, metric in results.study.evaluation.metrics.items()
        },
        "training": _build_table(
            results.find_summaries("trainings"), "name task images seconds hardware seconds_waiting_for_data"
        ),
    }


def write_tables(results: StudyResults, output_directory: Path) -> None:
    """Write each table of `build_tables` as a CSV file in `output_directory`, which is created if it is missing."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, table in build_tables(results).items():
        write_csv(output_directory / f"{name}.csv", table)
