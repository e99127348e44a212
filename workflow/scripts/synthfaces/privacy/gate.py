"""Loads the evidence on a set, and stores its verdict, its verdict history and its private list of withheld files.

A record holds image digests only: no image, embedding or name.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from synthfaces.core.faceset import FaceSet, Rejections
from synthfaces.core.hashing import hash_to_int
from synthfaces.core.tables import Summary, read_summary, write_csv
from synthfaces.privacy import outcomes
from synthfaces.privacy.evidence import Evidence, JudgeSearch, count_matches
from synthfaces.privacy.gallery import DUPLICATES_FILE, SurveyedFaces
from synthfaces.privacy.outcomes import CLEARED, FOUND, NOT_CHECKED, PARTLY_CLEARED, STATUSES, WHOLE_SET
from synthfaces.privacy.settings import GatePolicy
from synthfaces.privacy.verdict import PreviousVerdict, Verdict, decide_verdict

# In decreasing order of severity. Non-mated identities also give possible matches, but neither of the other two.
FINDINGS = "copy", "likely match", "possible match"
WITHHELD_COLUMNS = ["name", "identity", "reason", "found_by", "score", "real_picture", "finding"]
# The paths of a set's audit files, and the properties of the set that follow from the config.
AuditInputs = Mapping[str, Any]


class VerdictHistory:
    """The verdict records of one set. They are keyed by image content, so renaming a dataset has no effect.

    Args:
        directory: The directory of the records of all sets.
        image_keys: The content hash of each row of the set, int64 (N,).
        source: The set's current source.
    """

    def __init__(self, directory: Path, image_keys: np.ndarray, source: SurveyedFaces) -> None:
        self.directory, self.image_keys = directory, image_keys
        self.source_keys = np.unique(np.concatenate(source.load_index_arrays("keys")))
        self.current_keys = np.concatenate([self.source_keys, *source.load_index_arrays("name_keys")])
        self.has_forgotten = source.coverage["forgotten_people"] + source.coverage["forgotten_pictures"] > 0

    def find_previous_verdict(self) -> PreviousVerdict | None:
        """Merge the verdicts from before the source lost images. Return None if it has lost none."""
        statuses, withheld = [], np.zeros(len(self.image_keys), bool)
        for path in sorted(self.directory.glob("*.npz")):
            with np.load(path) as record:
                is_recorded = np.isin(self.image_keys, record["pictures"])
                is_current = np.isin(record["source"], self.current_keys)
                if is_recorded.any() and not is_current.all() and (is_recorded.all() or is_current.any()):
                    withheld |= np.isin(self.image_keys, record["withheld"])
                    # Images that were added later were never compared with the removed identities.
                    statuses += [str(record["status"]), CLEARED if is_recorded.all() else NOT_CHECKED]
        if not statuses:
            return PreviousVerdict(NOT_CHECKED, withheld) if self.has_forgotten else None
        return PreviousVerdict(max(statuses, key=STATUSES.index), withheld)

    def record_verdict(self, verdict: Verdict) -> None:
        """Write the record of `verdict` atomically, and delete the records that it supersedes."""
        set_digest = f"{hash_to_int(np.unique(self.image_keys).tobytes()) % 2**64:016x}"
        path = self.directory / f"{set_digest}-{hash_to_int(self.source_keys.tobytes()) % 2**64:016x}.npz"
        self.directory.mkdir(parents=True, exist_ok=True)
        withheld = self.image_keys[~verdict.passed & (verdict.withheld[: len(self.image_keys)] != WHOLE_SET)]
        # Every audit detects a coverage gap anew. Storing one would keep it in force after it is fixed.
        status = CLEARED if verdict.status == PARTLY_CLEARED and verdict.outcome != FOUND else verdict.status
        temporary_path = self.directory / f"{path.stem}.{np.random.default_rng().integers(2**32)}.part"
        with temporary_path.open("wb") as file:
            np.savez(file, pictures=self.image_keys, withheld=withheld, source=self.source_keys, status=status)
        temporary_path.replace(path)
        for older_path in set(self.directory.glob(f"{set_digest}-*.npz")) - {path}:
            # The new verdict covers every source image that the older one did.
            if np.isin(np.load(older_path)["source"], self.current_keys).all():
                older_path.unlink(missing_ok=True)


def get_findings(evidence: Evidence) -> np.ndarray:
    """Return each face's entry of FINDINGS, or an empty string."""
    possible = evidence.get_judges_mask("flagged", "centre_flagged", "portrait") | evidence.get_mask("possible_copy")
    masks = [evidence.get_mask("copy"), evidence.is_likely, possible]
    return np.select(masks, FINDINGS, "")


def _attach_scores(table: pd.DataFrame, evidence: Evidence, source_names: np.ndarray) -> None:
    """Fill in the comparison that withheld each face, or else its nearest source image under the first judge."""

    def assign_scores(mask: np.ndarray | pd.Series, found_by: str, scores: pd.Series, nearest: pd.Series) -> None:
        rows = np.flatnonzero(mask)
        table.loc[rows, "found_by"], table.loc[rows, "score"] = found_by, scores.to_numpy(float)[rows]
        table.loc[rows, "real_picture"] = source_names[nearest.to_numpy()[rows]]

    # Later assignments replace earlier ones.
    for search in evidence.searches[:1]:
        assign_scores(np.ones(len(table)), search.summary["judge"], search.matches["score"], search.matches["nearest"])
    for flag, prefix in ("centre_flagged", "centre_"), ("flagged", ""), ("centre_likely", "centre_"), ("likely", ""):
        for search in reversed(evidence.searches):
            matches, judge = search.matches, search.summary["judge"]
            assign_scores(matches[flag], judge, matches[f"{prefix}score"], matches[f"{prefix}nearest"])
    is_pixel_match = table["reason"].isin([outcomes.COPY, outcomes.POSSIBLE_COPY])
    assign_scores(is_pixel_match, "pixels", evidence.faces["likeness"], evidence.faces["original"])


def build_withheld_list(
    evidence: Evidence, verdict: Verdict, source_names: np.ndarray, duplicates: pd.DataFrame
) -> pd.DataFrame:
    """Return one row per withheld file, in decreasing order of severity.

    Args:
        evidence: The evidence on the set.
        verdict: The verdict on it.
        source_names: The file name of each source face.
        duplicates: Each `duplicate` file that has the same bytes as the searched file `name`.
    """
    table = evidence.faces[["name", "identity"]].assign(
        reason=verdict.withheld,
        found_by="",
        score=np.nan,
        real_picture="",
        finding=pd.Categorical(get_findings(evidence), [*FINDINGS, ""]),
    )
    _attach_scores(table, evidence, source_names)
    is_by_centroid = evidence.get_judges_mask("centre_likely") & ~evidence.get_judges_mask("likely")
    table.loc[is_by_centroid & (table["reason"] == outcomes.MATCH), "reason"] = outcomes.CENTROID_MATCH
    # An additional face without a finding adds nothing to its file's own row.
    is_redundant = ~evidence.is_row & (table["finding"] == "") & table["name"].isin(table["name"][evidence.is_row])
    table = table[(verdict.withheld != "") & ~is_redundant]
    repeated = table.merge(duplicates, on="name").assign(name=lambda rows: rows["duplicate"])
    table = pd.concat([table, repeated[WITHHELD_COLUMNS]]).sort_values(["finding", "score"], ascending=[True, False])
    return table.drop_duplicates("name")


def _open_source(inputs: AuditInputs) -> SurveyedFaces:
    return SurveyedFaces(*(list(map(Path, inputs[key])) for key in ("real", "surveys")))


def _load_faces(inputs: AuditInputs) -> tuple[pd.DataFrame, SurveyedFaces | None]:
    """Load the face table and the survey. A set without a source has no survey, unless it may pass unchecked."""
    if not inputs["own_survey"]:
        table = FaceSet(Path(inputs["faceset"])).table[["name", "identity"]]
        flags = {"upright": True, "is_row": True, "copy": False, "possible_copy": False}
        return table.assign(**flags, likeness=0.0, original=0, key=0), None
    surveyed = SurveyedFaces([Path(inputs["faceset"])], [Path(inputs["own_survey"][0])])
    is_row, keys = np.arange(len(surveyed)) < surveyed.row_count, np.zeros(len(surveyed), np.int64)
    keys[is_row] = surveyed.load_index_arrays("keys")[0][: surveyed.row_count]
    columns = {
        "name": surveyed.read_column("name"),
        "identity": surveyed.get_identities(),
        "upright": surveyed.get_face_array("upright"),
    }
    return pd.read_parquet(inputs["inspection"][0]).assign(**columns, is_row=is_row, key=keys), surveyed


def _load_evidence(inputs: AuditInputs) -> Evidence:
    searches, (faces, surveyed) = [], _load_faces(inputs)
    for summary_path, matches_path in zip(inputs["audits"], inputs["matches"], strict=True):
        summary = read_summary(Path(summary_path))
        is_involved = summary["same_model_as"] or summary.get("may_know_source")
        independent = summary["judge"] in inputs["independent"] and not is_involved
        searches.append(JudgeSearch(summary, pd.read_parquet(matches_path), independent))
    source_coverage = _open_source(inputs).coverage if inputs["made_elsewhere"] else Counter[str]()
    own_coverage = surveyed.coverage if surveyed is not None and inputs["is_imported"] else None
    return Evidence(
        inputs["name"], faces, searches, inputs["obstacle"], source_coverage, own_coverage, inputs["is_base"]
    )


def _summarise_verdict(evidence: Evidence, verdict: Verdict) -> Summary:
    rows, own_coverage = evidence.faces[evidence.is_row], evidence.own_coverage or Counter[str]()
    sentence = f"{evidence.name} {outcomes.STATUS_VERBS[verdict.status]}, because {verdict.reason}."
    chance = pd.Series(evidence.chance_rate[evidence.is_row], rows.index).groupby(rows["identity"]).first()
    return {
        "outcome": verdict.outcome,
        "status": verdict.status,
        "may_be_shared": verdict.may_be_shared,
        "reason": verdict.reason,
        "remedy": verdict.remedy,
        "sentence": f"{verdict.outcome.capitalize()}: {sentence} {verdict.remedy}".rstrip(),
        "has_real_people": verdict.outcome == outcomes.FOUND,
        "identities": len(chance),
        "images": len(rows),
        "additional_faces": len(evidence.faces) - len(rows),
        "passed_identities": rows["identity"][verdict.passed].nunique(),
        "passed_images": int(verdict.passed.sum()),
        "chance_withheld": float(chance.mean()) if len(chance) else 0.0,
        "remaining": verdict.remaining,
        "power": None if np.isnan(evidence.mean_power) else evidence.mean_power,
        "detection_power": None if np.isnan(evidence.mean_power) else evidence.detection_power,
        "independent_judges": [search.summary["judge"] for search in evidence.searches if search.independent],
        "not_upright": int((verdict.withheld == outcomes.NOT_UPRIGHT).sum()),
        "too_poor": int((verdict.withheld == outcomes.TOO_POOR).sum()),
        "withheld_earlier": int((verdict.withheld == outcomes.EARLIER).sum()),
        "unsearched_own_files": own_coverage["unsearched_pictures"] + own_coverage["unsearched_files"],
    }


def run_gate(
    family: Sequence[AuditInputs], policy: GatePolicy, history_directory: Path, passed_path: Path, withheld_path: Path
) -> Summary:
    """Decide the verdict on one set, and write its results.

    Args:
        family: The inputs of the set, followed by those of the sets that share its identities.
        policy: The thresholds of the decision.
        history_directory: The directory of the `VerdictHistory`.
        passed_path: The npy file for the mask of the rows that passed.
        withheld_path: The CSV file for the list of withheld files. It names real images, so it is private.

    Returns:
        The summary of the verdict, with the match counts and the source's coverage.
    """
    evidence, *relatives = map(_load_evidence, family)
    source, history = _open_source(family[0]), None
    if family[0]["made_elsewhere"]:
        history = VerdictHistory(history_directory, evidence.faces["key"].to_numpy()[evidence.is_row], source)
    verdict = decide_verdict(evidence, policy, relatives, history.find_previous_verdict() if history else None)
    if history:
        history.record_verdict(verdict)
    np.save(passed_path, verdict.passed)
    duplicates = pd.DataFrame(columns=["duplicate", "name"], dtype=str)
    for survey in family[0]["own_survey"]:
        duplicates = pd.read_parquet(Path(survey, DUPLICATES_FILE))
    source_names = source.read_column("name") if source.parts else np.empty(0, object)
    write_csv(withheld_path, build_withheld_list(evidence, verdict, source_names, duplicates))
    # A name with "@" denotes a set before its filter, which the report omits.
    reported = [evidence, *(member for member in relatives if "@" not in member.name)]
    return {
        **_summarise_verdict(evidence, verdict),
        **evidence.match_counts,
        "family_matches": count_matches(reported) if relatives else None,
        "source_pictures": source.coverage["pictures"],
        "unsearched_pictures": source.coverage["unsearched_pictures"],
        "unsearched_files": source.coverage["unsearched_files"],
        "unsearched_people": source.coverage["unsearched_people"],
    }


def write_passed_faces(
    faceset: FaceSet, passed: np.ndarray, verdict: Summary, output_directory: Path, rejections_path: Path
) -> Summary:
    """Write the rows in `passed` as a face set, list the others in `rejections_path`, and return the counts."""
    rejections, is_whole_set = Rejections(), verdict["status"] in (outcomes.NOT_CHECKED, outcomes.LEAKS)
    for name in faceset.table["name"][~passed]:
        rejections.add(name, "withheld by the privacy gate" + f" ({verdict['status']})" * is_whole_set)
    faceset.write_subset(passed, output_directory)
    return rejections.write_report(output_directory, rejections_path)
