"""The evidence on one set, and the reasons for which it cannot support a clean verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.core.errors import format_count
from synthfaces.core.tables import Summary
from synthfaces.privacy.matching import LIKELY_COLUMNS
from synthfaces.privacy.outcomes import EARLIER, NOT_UPRIGHT, TOO_POOR
from synthfaces.privacy.settings import GatePolicy

# A set is cleared only if less than this fraction of the identities that pass are estimated to be real.
MAX_REMAINING_FRACTION = 0.01
CONVERT_FILES_REMEDY = "Convert or remove the files that unsearched.csv lists under results/private/surveys/."
LARGE_NETWORKS = {"IResNet-100", "IResNet-200"}
# The judges that a remedy can name, in increasing order of accuracy, each with the networks that make it redundant.
SUGGESTED_JUDGES = {"edgeface-s": {"EdgeFace"}, "cvlface-ir101-webface4m": LARGE_NETWORKS}


class JudgeSearch(NamedTuple):
    """One judge's audit of one set."""

    summary: Summary
    matches: pd.DataFrame
    # Whether the judge was neither used to generate the set nor trained on the source's identities.
    independent: bool


@dataclass
class Evidence:
    """The results of all searches of one set.

    Arrays and tables have one entry per face: the rows of the face set, then the survey's additional faces.
    """

    name: str
    # The columns `name`, `identity`, `key`, `upright` and `is_row`, and those of `find_copies`.
    faces: pd.DataFrame
    searches: Sequence[JudgeSearch]
    # The reason why the config alone rules out a check, if it does.
    obstacle: str | None = None
    # The source's coverage counts, if the set's generator may have been trained on the source's original files.
    source_coverage: Counter[str] = field(default_factory=Counter)
    # The set's coverage counts, if it exists as files that its user could publish. None for a sampled set.
    own_coverage: Counter[str] | None = None
    is_base: bool = False

    def get_mask(self, column: str) -> np.ndarray:
        """Return the boolean `column` of `faces`."""
        return self.faces[column].to_numpy(bool)

    def get_judges_mask(self, *columns: str) -> np.ndarray:
        """Return a mask of the faces for which any judge has set any of `columns`."""
        masks = [search.matches[column].to_numpy(bool) for search in self.searches for column in columns]
        return np.any([np.zeros(len(self.faces), bool), *masks], axis=0)

    @cached_property
    def is_row(self) -> np.ndarray:
        """A mask of the faces that are rows of the face set."""
        return self.get_mask("is_row")

    @cached_property
    def identities(self) -> np.ndarray:
        """The identity name of each face."""
        return self.faces["identity"].to_numpy(object)

    @cached_property
    def clearing_searches(self) -> list[JudgeSearch]:
        """The searches that may clear the set."""
        return [search for search in self.searches if search.independent and not search.summary["unreliable_labels"]]

    @cached_property
    def power(self) -> np.ndarray:
        """The maximum power over `clearing_searches`, per face. NaN where there is none or it is unknown."""
        unknown = np.full(len(self.faces), np.nan)
        return np.fmax.reduce([unknown, *(search.matches["power"].to_numpy() for search in self.clearing_searches)])

    def get_low_quality_mask(self, min_power: float) -> np.ndarray:
        """Return a mask of the faces that no clearing judge both recognises as a face and has `min_power` on."""
        tables = [search.matches for search in self.clearing_searches]
        return ~np.any([table["recognisable"] & (table["power"] >= min_power) for table in tables], axis=0)

    @cached_property
    def mean_power(self) -> float:
        """The mean of `power` over the rows, or NaN if there are none."""
        return float(self.power[self.is_row].mean()) if self.is_row.any() else np.nan

    @cached_property
    def detection_power(self) -> float:
        """The maximum probability, over `clearing_searches`, that one real identity becomes a likely match."""
        return float(
            np.fmax.reduce([np.nan, *(search.summary["detection_power"] or 0 for search in self.clearing_searches)])
        )

    @cached_property
    def chance_rate(self) -> np.ndarray:
        """The probability that the judges withhold each face's identity although it is not in the source."""
        pass_probabilities = [1 - search.matches["identity_chance"].to_numpy() for search in self.searches]
        return 1 - np.prod([np.ones(len(self.faces)), *pass_probabilities], axis=0)

    @cached_property
    def is_likely(self) -> np.ndarray:
        """A mask of the faces with a likely match under any judge."""
        return self.get_judges_mask(*LIKELY_COLUMNS)

    @cached_property
    def match_counts(self) -> Summary:
        """The result of `count_matches` for this set alone."""
        return count_matches([self])

    @cached_property
    def has_portraits(self) -> bool:
        """Whether any judge found portraits of the source identities with the same labels."""
        return any(search.summary["near_own_class"] for search in self.searches)

    @cached_property
    def has_real_identities(self) -> bool:
        """Whether there is a copy, a portrait, a likely match or an excess of matches."""
        has_excess = any(search.summary["excess"] for search in self.searches)
        return self.match_counts["copies"] > 0 or self.has_portraits or has_excess


def count_matches(sets: Sequence[Evidence]) -> Summary:
    """Count copies by file, and matches by identity. What several of `sets` share counts once.

    An identity counts only in its most severe category: copy, likely match or possible match.
    """
    faces = pd.concat(
        member.faces[["identity", "name", "key", "copy"]].assign(
            likely=member.is_likely,
            possible=member.get_judges_mask("identity_flagged") | member.get_mask("possible_copy"),
            chance=member.chance_rate,
        )
        for member in sets
    )
    identities = faces.groupby("identity")[["copy", "likely", "possible", "chance"]].max()
    # A base image has the same pixels in each of its mated sets.
    copies = faces[faces["copy"]].drop_duplicates(["identity", "key"] if len(sets) > 1 else "name")
    return {
        "copies": len(copies),
        "likely_matches": int((identities["likely"] & ~identities["copy"]).sum()),
        "possible_matches": int((identities["possible"] & ~identities["likely"] & ~identities["copy"]).sum()),
        "chance_matches": float(identities["chance"].sum()),
        "possible_excess": any(search.summary["possible_excess"] for member in sets for search in member.searches),
    }


class BlockingReason(NamedTuple):
    """A reason why a set is not fully cleared, and the action that resolves it. Both are shown to the user."""

    reason: str
    remedy: str = ""


def _suggest_judge(evidence: Evidence, alternative: str = "") -> str:
    """Return a sentence that names a stronger judge that is not in use, after `alternative` if there is one."""
    prefix = f"{alternative}, or use" if alternative else "Use"
    networks = {search.summary["network"] for search in evidence.searches}
    unused = [name for name, equivalents in SUGGESTED_JUDGES.items() if not networks & equivalents]
    if not unused or LARGE_NETWORKS & {search.summary["network"] for search in evidence.searches if search.independent}:
        return f"{prefix} a stronger judge, if one exists for such images."
    return f"{prefix} a stronger judge, such as {unused[0]}."


def _list_source_gaps(evidence: Evidence, policy: GatePolicy) -> Iterator[str]:
    coverage = evidence.source_coverage
    if count := coverage["unsearched_people"]:
        yield f"{format_count(count, 'person', 'people')} of its source could not be searched for"
    if count := coverage["unsearched_files"]:
        yield f"the content of {format_count(count, 'file')} of its source could not be searched"
    if (count := coverage["unsearched_pictures"]) > policy.max_unsearched * coverage["pictures"]:
        yield (
            f"{count:,} of its source's {coverage['pictures']:,} pictures are unreadable or show no face, "
            f"and at most {100 * policy.max_unsearched:g}% may"
        )


def get_blocking_reason(evidence: Evidence, policy: GatePolicy) -> BlockingReason | None:
    """Return the reason why no part of the set can be cleared regardless of its matches, or None."""
    if evidence.obstacle:
        return BlockingReason(evidence.obstacle)
    if gap := next(_list_source_gaps(evidence, policy), None):
        return BlockingReason(gap, CONVERT_FILES_REMEDY)
    if not any(search.independent for search in evidence.searches):
        reason = "every judge helped to make it under another name, or was trained by synthfaces on unknown people"
        return BlockingReason(reason, "Add another judge.")
    if not evidence.is_row.any():
        return BlockingReason("it has no pictures")
    if not evidence.clearing_searches:
        reason = "half or more of its source's pictures look mislabelled to its judges"
        return BlockingReason(reason, _suggest_judge(evidence, "Correct the source's labels"))
    if np.isnan(evidence.mean_power):
        reason = "a judge's power cannot be measured on its source, which needs people with two different photos each"
        return BlockingReason(reason, "Label the source by person.")
    if evidence.mean_power < policy.min_power:
        reason = (
            f"on pictures as poor as these, its judges are sure to find only {evidence.mean_power:.0%} of the "
            f"source's people, and {policy.min_power:.0%} are needed"
        )
        return BlockingReason(reason, _suggest_judge(evidence))
    return None


def get_detection_weakness(evidence: Evidence, policy: GatePolicy) -> BlockingReason | None:
    """Return a reason if the judges would withhold one real identity, but not distinguish it from a chance match."""
    if evidence.detection_power >= policy.min_power:
        return None
    reason = (
        f"its judges are too weak for this many comparisons: they would tell a single real person from chance "
        f"in only {evidence.detection_power:.0%} of cases"
    )
    return BlockingReason(reason, _suggest_judge(evidence))


def list_gaps(evidence: Evidence, withheld: np.ndarray, policy: GatePolicy) -> Iterator[BlockingReason]:
    """Yield each reason why the whole set cannot be cleared, although the images that pass are.

    Only the passing images of a sampled set are ever exported, so its withheld images cause no gap.

    Args:
        evidence: The evidence on the set.
        withheld: Each face's reason for being withheld, or an empty string.
        policy: The thresholds of the decision.
    """
    if (coverage := evidence.own_coverage) is not None:
        if count := coverage["unsearched_pictures"] + coverage["unsearched_files"]:
            yield BlockingReason(f"{format_count(count, 'file')} of it could not be searched", CONVERT_FILES_REMEDY)
        poor_count = int(np.isin(withheld, [NOT_UPRIGHT, TOO_POOR]).sum())
        if poor_count > policy.max_unsearched * evidence.is_row.sum():
            reason = f"{poor_count:,} of its pictures are too poor to judge, or hold no upright face"
            yield BlockingReason(reason, _suggest_judge(evidence, "Remove them from the set"))
        if weakness := get_detection_weakness(evidence, policy):
            yield weakness
    if count := evidence.source_coverage["undecodable_pictures"]:
        yield BlockingReason(f"{format_count(count, 'picture')} of its source could not be read", CONVERT_FILES_REMEDY)
    if count := int((withheld == EARLIER).sum()):
        reason = f"{format_count(count, 'picture')} of it matched source pictures that have since been removed"
        yield BlockingReason(reason, "Remove them from the set.")


def suggest_more_evidence(evidence: Evidence, policy: GatePolicy) -> str:
    """Return the remedy for matches that chance may explain, but whose estimate reaches `MAX_REMAINING_FRACTION`."""
    identity_count = len(set(evidence.identities[evidence.is_row]))
    chance_rate, misses_per_match = evidence.chance_rate[evidence.is_row].mean(), 1 / evidence.mean_power - 1
    # From this size on, two standard deviations of the chance matches stay under MAX_REMAINING_FRACTION.
    required_count = (2 * misses_per_match / MAX_REMAINING_FRACTION) ** 2 * chance_rate / (1 - chance_rate + 1e-9)
    # An excess far beyond the set's own sampling error is due to the threshold, which a larger set does not improve.
    match_count = len(set(evidence.identities[evidence.get_judges_mask("identity_flagged") & evidence.is_row]))
    is_sampling_error = match_count - chance_rate * identity_count <= 4 * np.sqrt(chance_rate * identity_count)
    if required_count > identity_count and is_sampling_error:
        suggested_count = max(required_count, 2 * identity_count)
        rounded_count = int(np.ceil(suggested_count / 100) * 100)
        return f"A larger set would settle it: about {rounded_count:,} identities in place of {identity_count:,}."
    return _suggest_judge(evidence, "To settle it, add people to the source")
