"""Decides a set's outcome and which images may be released. All other code only reads the `Verdict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.core.errors import format_count
from synthfaces.privacy import outcomes
from synthfaces.privacy.evidence import (
    MAX_REMAINING_FRACTION,
    BlockingReason,
    Evidence,
    JudgeSearch,
    get_blocking_reason,
    get_detection_weakness,
    list_gaps,
    suggest_more_evidence,
)
from synthfaces.privacy.matching import estimate_missed_identities
from synthfaces.privacy.outcomes import CLEARED, LEAKS, NOT_CHECKED, PARTLY_CLEARED, STATUSES
from synthfaces.privacy.settings import GatePolicy


class PreviousVerdict(NamedTuple):
    """The merged verdicts from before the source lost images."""

    status: str
    # A mask of the face set rows that they withheld.
    withheld: np.ndarray


class Assessment(NamedTuple):
    """A candidate status with its explanation. The most severe assessment determines the verdict."""

    status: str
    reason: str
    remedy: str = ""
    has_real_people: bool = False


@dataclass
class Verdict:
    """The gate's decision on one set. `outcome` and `status` are constants of `outcomes`."""

    outcome: str
    status: str
    reason: str
    # The action that would resolve an inconclusive outcome or strengthen a clean one. It may be empty.
    remedy: str
    # Per face: why it is withheld, or an empty string.
    withheld: np.ndarray
    # A mask of the face set rows that may be released.
    passed: np.ndarray
    # The estimated fraction of real identities among those that pass, or None if it cannot be estimated.
    remaining: float | None

    @property
    def may_be_shared(self) -> str:
        """One of `outcomes.ANSWERS`."""
        if not self.passed.any():
            return outcomes.NO
        return {CLEARED: outcomes.YES, PARTLY_CLEARED: outcomes.PARTLY}.get(self.status, outcomes.UNCHECKED)


def _estimate_missed(evidence: Evidence, policy: GatePolicy) -> float:
    """Estimate the undetected real identities, as the maximum over the judges with a power of `policy.min_power`.

    If no judge has that power, the maximum is over all judges.
    """
    rows, is_copy = evidence.is_row, evidence.get_mask("copy")
    labels, best_power = pd.factorize(evidence.identities[rows])[0], np.fmax(evidence.power[rows], policy.min_power)
    has_copy = pd.Index(evidence.identities).isin(set(evidence.identities[is_copy]))

    def estimate_for_judge(search: JudgeSearch) -> float:
        matches = search.matches[rows]
        power = np.fmax(matches["power"].to_numpy(), policy.min_power)
        by_image = matches["flagged"].to_numpy() | is_copy[rows], search.summary["stranger_rate"]
        by_identity = matches["identity_flagged"].to_numpy() | has_copy[rows], matches["identity_chance"].to_numpy()
        return max(estimate_missed_identities(labels, *level, power, best_power) for level in (by_image, by_identity))

    strong_searches = [search for search in evidence.searches if search.matches["power"].mean() >= policy.min_power]
    estimates = map(estimate_for_judge, strong_searches or evidence.searches)
    return max(estimates, default=float(evidence.match_counts["copies"]))


def _get_face_reasons(evidence: Evidence, blocking_reason: BlockingReason | None, policy: GatePolicy) -> np.ndarray:
    """Return each face's most severe reason to be withheld, ignoring other faces, or an empty string."""
    # If the set cannot be checked at all, low-quality images are no less checked than the others.
    is_poor = False if blocking_reason else evidence.get_low_quality_mask(policy.min_power)
    masks = {
        outcomes.COPY: evidence.get_mask("copy"),
        outcomes.MATCH: evidence.get_judges_mask("flagged"),
        outcomes.CENTROID_MATCH: evidence.get_judges_mask("centre_flagged"),
        outcomes.POSSIBLE_COPY: evidence.get_mask("possible_copy"),
        outcomes.PORTRAIT: evidence.get_judges_mask("portrait"),
        outcomes.NOT_UPRIGHT: ~evidence.get_mask("upright") & evidence.is_row,
        outcomes.TOO_POOR: is_poor & evidence.is_row,
    }
    return np.select(list(masks.values()), list(masks), "").astype(object)


def _get_withheld_identities(evidence: Evidence, reasons: np.ndarray) -> set[str]:
    mask = evidence.get_mask("copy") | evidence.get_mask("possible_copy") | evidence.get_judges_mask("identity_flagged")
    # Mates are unusable without their base image, so any withheld base image withholds its identity.
    return set(evidence.identities[mask | ((reasons != "") & evidence.is_base)])


def _estimate_remaining(evidence: Evidence, withheld: np.ndarray, policy: GatePolicy) -> float:
    passed_count = len(set(evidence.identities[(withheld == "") & evidence.is_row]))
    if not passed_count:
        return float(evidence.has_real_identities)
    return min(1.0, _estimate_missed(evidence, policy) / passed_count)


def _describe_real_people(evidence: Evidence) -> str:
    clauses = []
    if count := evidence.match_counts["copies"]:
        clauses.append(f"{format_count(count, 'picture is a copy', 'pictures are copies')} of the source's")
    if count := evidence.match_counts["likely_matches"]:
        clauses.append(f"{format_count(count, 'identity matches', 'identities match')} the source beyond chance")
    return " and ".join(clauses) or "it has more matches than strangers would"


def _assess_set(
    evidence: Evidence,
    blocking_reason: BlockingReason | None,
    withheld: np.ndarray,
    remaining: float,
    policy: GatePolicy,
) -> Assessment:
    """Assess one set, ignoring the sets that share its identities."""
    if evidence.has_portraits:
        reason = "its identities are portraits of the source's people whose labels they carry"
        return Assessment(LEAKS, reason, has_real_people=True)
    exceeds_limit = remaining >= MAX_REMAINING_FRACTION
    has_real_people, description = evidence.has_real_identities, _describe_real_people(evidence)
    qualifier = "that would be left" if exceeds_limit else "that pass"
    estimate = f"an estimated {remaining:.1%} of the identities {qualifier} are real people whom the judges missed"
    if has_real_people and exceeds_limit:
        risk = "too many of the rest may be real people whom the judges missed" if blocking_reason else estimate
        reason = f"{description}, and {'no identity can be trusted' if remaining == 1 else risk}"
        return Assessment(LEAKS, reason, has_real_people=True)
    if blocking_reason:
        reason = blocking_reason.reason + f"; even so, {description}" * has_real_people
        return Assessment(NOT_CHECKED, reason, blocking_reason.remedy, has_real_people)
    if not evidence.get_mask("upright")[evidence.is_row].any():
        return Assessment(NOT_CHECKED, "none of its pictures holds an upright face", "", has_real_people)
    if exceeds_limit:
        reason = f"its matches may be chance, but if they are not, {estimate}"
        return Assessment(NOT_CHECKED, reason, suggest_more_evidence(evidence, policy))
    if not ((withheld == "") & evidence.is_row).any():
        return Assessment(NOT_CHECKED, "every one of its pictures is withheld", "A larger set would settle it.")
    if has_real_people:
        return Assessment(PARTLY_CLEARED, f"{description}; those identities are withheld, and {estimate}", "", True)
    if gaps := list(list_gaps(evidence, withheld, policy)):
        reasons, remedies = (dict.fromkeys(texts) for texts in zip(*gaps, strict=True))
        # One remedy can end with another.
        distinct = [text for text in remedies if sum(other.lower().endswith(text.lower()) for other in remedies) == 1]
        return Assessment(PARTLY_CLEARED, "; and ".join(reasons), " ".join(distinct))
    judges = " and ".join(f"the judge '{search.summary['judge']}'" for search in evidence.clearing_searches)
    reason = f"{judges} had no part in making it and searched it: it has no more matches than strangers would"
    weakness = get_detection_weakness(evidence, policy)
    advice = f"Share only what passed, since {weakness.reason}. {weakness.remedy}" if weakness else ""
    return Assessment(CLEARED, f"{reason}, and {estimate}", advice)


def decide_verdict(
    evidence: Evidence, policy: GatePolicy, relatives: Sequence[Evidence] = (), previous: PreviousVerdict | None = None
) -> Verdict:
    """Decide the outcome and status of a set, and which of its faces are withheld.

    Args:
        evidence: The evidence on the set.
        policy: The thresholds of the decision.
        relatives: The other sets with the same identities. A base set and its mated sets share one verdict.
        previous: The verdict from before the source lost images, if it has.
    """
    family = [evidence, *relatives]
    blocking_reasons = [get_blocking_reason(member, policy) for member in family]
    reasons = [_get_face_reasons(*pair, policy) for pair in zip(family, blocking_reasons, strict=True)]
    withheld_identities = list(map(_get_withheld_identities, family, reasons))
    family_identities = set[str]().union(*withheld_identities)
    for member, member_reasons, identities in zip(family, reasons, withheld_identities, strict=True):
        for selected, reason in (identities, outcomes.SAME_IDENTITY), (family_identities, outcomes.RELATED_SET):
            member_reasons[pd.Index(member.identities).isin(selected) & (member_reasons == "")] = reason
    withheld = reasons[0]
    if previous:
        rows = np.flatnonzero(previous.withheld)
        withheld[rows[withheld[rows] == ""]] = outcomes.EARLIER

    remaining = [_estimate_remaining(*pair, policy) for pair in zip(family, reasons, strict=True)]
    assessments = [_assess_set(evidence, blocking_reasons[0], withheld, remaining[0], policy)]
    for index, member in enumerate(relatives, 1):
        if member.is_row.any():
            assessment = _assess_set(member, blocking_reasons[index], reasons[index], remaining[index], policy)
            reason = f"it shares its identities with {member.name}, and there {assessment.reason}"
            assessments.append(assessment._replace(reason=reason))
    if previous:
        reason = "its source has lost pictures or people, and no verdict from before then clears all of it"
        remedy = "If they showed nobody, delete results/private/verdicts/."
        assessments.append(Assessment(previous.status, reason, remedy))
    status, reason, remedy, _ = max(assessments, key=lambda item: (STATUSES.index(item.status), item.has_real_people))
    outcome = outcomes.NO_SIGN if status == CLEARED else outcomes.INCONCLUSIVE
    if status == LEAKS or any(assessment.has_real_people for assessment in assessments):
        outcome = outcomes.FOUND

    # `allow_unchecked` releases a set that was not checked, but never one that leaks.
    if status == LEAKS or (status == NOT_CHECKED and not policy.allow_unchecked):
        withheld[withheld == ""] = outcomes.WHOLE_SET
    estimate = None if blocking_reasons[0] else remaining[0]
    return Verdict(outcome, status, reason, remedy, withheld, (withheld == "")[evidence.is_row], estimate)
