"""Error rates and the privacy audit, without a study."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from synthfaces.alignment.locator import FaceLocator
from synthfaces.api.faces import Faces
from synthfaces.api.models import FaceRecognizer
from synthfaces.core.errors import StudyError
from synthfaces.core.formats import is_own_model
from synthfaces.core.progress import show_progress_bars
from synthfaces.evaluation.embeddings import l2_normalize
from synthfaces.evaluation.separability import RATES, measure_separability
from synthfaces.evaluation.settings import ScoringSettings
from synthfaces.privacy.gallery import UNSEARCHED_FILE
from synthfaces.privacy.pipeline import EmbeddedSet, SourceAuditor

OWN_JUDGE_REASON = "its judge was trained by synthfaces, perhaps on these people, so it can withhold but not clear"


@dataclass(frozen=True)
class VerificationRates:
    """Error rates as fractions. A rate is None if there are too few pairs to measure it.

    Attributes:
        fmr100: The FNMR at an FMR of 1%.
        fmr1000: The FNMR at an FMR of 0.1%.
        intervals: The 95% confidence interval of each measured rate.
    """

    eer: float | None
    fmr100: float | None
    fmr1000: float | None
    intervals: dict[str, tuple[float, float]]
    genuine_pairs: int
    impostor_pairs: int


@dataclass(frozen=True)
class AuditReport:
    """The gate's verdict on a set.

    Attributes:
        outcome: `no sign of real people`, `real people found` or `could not check`.
        status: `cleared`, `partly cleared`, `not checked` or `leaks`.
        passed: bool of shape (N,), True for the faces that may be shared.
        withheld: One row per withheld file. It names real people.
        unsearched: The content that could not be searched: `side` (`real` or `synthetic`), `name` and `reason`.
    """

    outcome: str
    status: str
    reason: str
    remedy: str
    passed: np.ndarray = field(repr=False)
    withheld: pd.DataFrame = field(repr=False)
    unsearched: pd.DataFrame = field(repr=False)


def error_rates(embeddings: ArrayLike, labels: ArrayLike, *, seed: int = 0) -> VerificationRates:
    """Compute the error rates of a study's separability.csv.

    Args:
        embeddings: Shape (N, D). They are normalized here.
        labels: Shape (N,), numbers or names.
        seed: Seeds the choice of impostor pairs and the bootstrap.
    """
    vectors, identities = np.asarray(embeddings, np.float32), np.asarray(labels)
    if vectors.ndim != 2 or identities.shape != (len(vectors),):
        raise StudyError(f"expected N embeddings and N labels; got the shapes {vectors.shape} and {identities.shape}")
    if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):
        raise StudyError("embeddings must be finite, and none may be all zero")
    indices = np.unique(identities, return_inverse=True)[1]
    summary = measure_separability(l2_normalize(vectors), indices, ScoringSettings(), seed)
    measured = [rate for rate in RATES if f"{rate}_low" in summary]
    intervals = {rate: (float(summary[f"{rate}_low"]), float(summary[f"{rate}_high"])) for rate in measured}
    eer, fmr100, fmr1000 = (float(summary[rate]) if rate in measured else None for rate in RATES)
    return VerificationRates(eer, fmr100, fmr1000, intervals, summary["genuine_scores"], summary["impostor_scores"])


@show_progress_bars()
def audit(
    faces: Faces, *, source: Faces, judge: FaceRecognizer, made_with: Sequence[FaceRecognizer] = ()
) -> AuditReport:
    """Search a synthetic set for the real identities of its source, under the gate's default settings.

    Args:
        faces: The synthetic set.
        source: All real images that its generator was trained on, from `open_faces`.
        judge: The recognizer that searches.
        made_with: Each recognizer that had a part in making the set. A judge among them cannot clear it.
    """
    if not (source_files := source.open_source()):
        raise StudyError("source must be real images from open_faces; got a sampled set")
    is_own_judge = isinstance(judge.weights, Path) and is_own_model(judge.weights)
    with TemporaryDirectory(prefix="synthfaces-") as temporary_directory:
        directories = {side: Path(temporary_directory, side) for side in ("real", "synthetic")}
        real = EmbeddedSet(source, source_files, judge.embed(source))
        auditor = SourceAuditor(real, judge, FaceLocator(judge.runtime), directories["real"])
        result = auditor.audit_set(
            EmbeddedSet(faces, faces.open_source(), judge.embed(faces)),
            directories["synthetic"],
            makers=[(maker.kind, maker) for maker in made_with],
            obstacle=OWN_JUDGE_REASON if is_own_judge else None,
        )
        tables = [
            pd.read_csv(path / "survey" / UNSEARCHED_FILE, dtype=str).assign(side=side)
            for side, path in directories.items()
        ]
    outcome, status, reason, remedy = (result.summary[key] for key in ("outcome", "status", "reason", "remedy"))
    remedy = remedy.replace("unsearched.csv lists under results/private/surveys/", "`unsearched` lists")
    unsearched = pd.concat(tables, ignore_index=True)
    return AuditReport(outcome, status, reason, remedy, result.passed, result.withheld, unsearched)
