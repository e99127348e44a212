"""Applies the quality filter, and reports its rejections and the error rates per demographic group."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import FaceSet, Rejections
from synthfaces.core.tables import Summary, write_csv
from synthfaces.evaluation.error_rates import ErrorRates, has_enough_impostors
from synthfaces.evaluation.separability import NO_GENUINE_PAIRS, TOO_FEW_IMPOSTORS
from synthfaces.evaluation.settings import FilterLimits
from synthfaces.io.sources.text_tables import read_lines, to_posix_path

UNMEASURED = "no face to measure"
# Their limit bounds the absolute value. Any other single limit is a minimum.
SIGNED_MEASURES = ("illumination", "yaw", "pitch", "roll")

# For the report per demographic group.
UNLISTED_GROUP = "(not in the table)"
KEY_COLUMNS = ("name", "identity")
TARGET_FMR = 0.01


def find_failures(measures: pd.DataFrame, limits: FilterLimits, has_age_model: bool) -> dict[str, pd.Series | None]:
    """Return, for each criterion with a limit, a mask of the rows that fail it, or None if it cannot be checked."""
    failures: dict[str, pd.Series | None] = {UNMEASURED: measures["eye_distance"].isna()}
    for name, limit in limits.model_dump(exclude={"preset"}, exclude_none=True).items():
        values = measures[name]
        if name == "age" and not has_age_model:
            failures[name] = None
        elif isinstance(limit, tuple):
            failures[name] = (values < limit[0]) | (values > limit[1])
        else:
            failures[name] = values.abs() > limit if name in SIGNED_MEASURES else values < limit
    return failures


def apply_filter(
    faceset: FaceSet,
    unfiltered_summary: Summary,
    measures: pd.DataFrame,
    limits: FilterLimits,
    has_age_model: bool,
    results_path: Path,
    output_directory: Path,
    rejections_path: Path,
) -> Summary:
    """Write the rows of `faceset` that pass `limits` as a new face set, and every row's result to `results_path`.

    Returns:
        `unfiltered_summary` with the filter's rejections added, and the `funnel` of rows left after each criterion.
    """
    is_kept, reasons = np.ones(len(faceset), bool), pd.Series("", measures.index)
    rejections, funnel = Rejections(), []
    for criterion, failed in find_failures(measures, limits, has_age_model).items():
        status, failed_count = "not checked", None
        if failed is not None:
            for name in measures["name"][failed & is_kept]:
                rejections.add(name, f"filter: {criterion}")
            is_kept &= ~failed.to_numpy(bool)
            reasons[failed] += f"{criterion}; "
            status, failed_count = "checked", failed.sum()
        funnel.append({"criterion": criterion, "status": status, "failed": failed_count, "remaining": is_kept.sum()})
    write_csv(results_path, measures.assign(kept=is_kept, reasons=reasons.str.removesuffix("; ")))
    faceset.write_subset(is_kept, output_directory)

    summary = {key: value for key, value in unfiltered_summary.items() if key != "dataset"}
    counts = rejections.write_report(output_directory, rejections_path)
    counts |= {"rejected": summary["rejected"] + counts["rejected"], "reasons": summary["reasons"] | counts["reasons"]}
    return summary | counts | {"unfiltered": len(faceset), "funnel": funnel}


def read_groups(path: Path) -> tuple[str, dict[str, str]]:
    """Read a user's table of groups. Return its key column ("name" or "identity"), and the group of each key."""
    lines = read_lines(path.read_bytes(), str(path))
    headers = ((index, [field.lower() for field in line.fields]) for index, line in enumerate(lines))
    header_index, header = next(((index, fields) for index, fields in headers if "group" in fields), (0, []))
    key_column = next((column for column in KEY_COLUMNS if column in header), None)
    if key_column is None:
        raise StudyError(f"{path} needs a header with the columns 'group' and either 'identity' or 'name'")
    groups: dict[str, str] = {}
    for line_number, fields in lines[header_index + 1 :]:
        cells = dict(zip(header, fields, strict=False))
        key, group = to_posix_path(cells.get(key_column, "")), cells.get("group")
        if group and groups.setdefault(key, group) != group:
            raise StudyError(f"{path}, line {line_number}: '{key}' is in both '{groups[key]}' and '{group}'")
    return key_column, groups


def drop_directory_groups(faceset: FaceSet, group_from: str | None) -> pd.DataFrame:
    """Return the face set's table, without its groups if they are directory names that `group_from` did not ask for.

    Groups are public, and a directory may be named after a real person. A stored face set can hold such groups.
    """
    table = faceset.table
    if group_from or "group" not in table:
        return table
    grouped = table[table["group"].notna()]
    in_paths = all(group in name.split("/")[:-1] for group, name in zip(grouped["group"], grouped["name"], strict=True))
    # A pack names its records by number, and takes their directories from a list, so the names cannot show it.
    has_hidden_paths = (faceset.identity_from or "").startswith("folder") and not table["name"].str.contains("/").any()
    return table.drop(columns="group") if in_paths or has_hidden_paths else table


def get_row_groups(groups_path: Path | None, table: pd.DataFrame) -> pd.Series | None:
    """Return the group of each row of `table`, from the file at `groups_path`, or else from its own column."""
    if not groups_path or table.empty:
        return table.get("group")
    key_column, groups = read_groups(groups_path)
    row_groups = table[key_column].map(groups)
    if row_groups.isna().all():
        raise StudyError(
            f"{groups_path}: none of its values under '{key_column}' is in the dataset, "
            f"whose first is '{table[key_column][0]}'"
        )
    return row_groups


def compute_group_rates(
    groups_path: Path | None, table: pd.DataFrame, filter_results: pd.DataFrame | None, score_paths: Mapping[str, Path]
) -> list[Summary]:
    """Return rejection rates by group, with FNMR and FMR for each judge at the whole set's threshold for TARGET_FMR.

    Args:
        table: The table of the face set before its filter.
        filter_results: The filter's `reasons` for each of those rows, or None if there is no filter.
        score_paths: Each judge's comparisons within the filtered set.
    """
    if (row_groups := get_row_groups(groups_path, table)) is None:
        return []
    codes, names = pd.factorize(row_groups.fillna(UNLISTED_GROUP), sort=True)
    codes = codes.astype(np.min_scalar_type(len(names)))
    reasons = pd.Series("", table.index) if filter_results is None else filter_results["reasons"].fillna("").astype(str)
    is_rejected = (reasons != "").to_numpy()
    is_badly_lit = reasons.str.contains("luminance|uniformity|illumination").to_numpy()
    counts = [
        {
            "group": name,
            "images": mask.sum(),
            "identities": table["identity"][mask].nunique(),
            "rejected": is_rejected[mask].mean(),
            "rejected_for_light": is_badly_lit[mask].mean(),
        }
        for name, mask in ((name, codes == code) for code, name in enumerate(names))
    ]
    rows = []
    for judge, path in score_paths.items():
        pairs = pd.read_parquet(path)
        scores, is_mated = pairs["score"].to_numpy(), pairs["genuine"].to_numpy()
        if not (is_mated.any() and has_enough_impostors((~is_mated).sum(), TARGET_FMR)):
            rows += [row | {"judge": judge, "fnmr": TOO_FEW_IMPOSTORS, "fmr": TOO_FEW_IMPOSTORS} for row in counts]
            continue
        threshold = ErrorRates.from_scores(scores[is_mated], scores[~is_mated]).find_threshold(TARGET_FMR)
        first, second = (codes[~is_rejected][pairs[side]] for side in ("first", "second"))
        for code, row in enumerate(counts):
            genuine, impostor = (scores[(first == code) & (second == code) & mask] for mask in (is_mated, ~is_mated))
            fnmr = (genuine < threshold).mean() if len(genuine) else NO_GENUINE_PAIRS
            fmr = (
                (impostor >= threshold).mean() if has_enough_impostors(len(impostor), TARGET_FMR) else TOO_FEW_IMPOSTORS
            )
            rows.append(row | {"judge": judge, "fnmr": fnmr, "fmr": fmr})
    return rows or counts
