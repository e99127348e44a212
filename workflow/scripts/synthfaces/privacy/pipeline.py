"""Chains the audit's stages in one process, as the workflow's rules do across jobs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from synthfaces.alignment.locator import FaceLocator
from synthfaces.core.faceset import FaceSet
from synthfaces.core.tables import Summary, write_summary
from synthfaces.io.models.embedder import Embedder
from synthfaces.io.sources.files import Source
from synthfaces.privacy.audit import (
    CalibrationPaths,
    audit_survey,
    find_class_portraits,
    find_same_model,
    load_source_index,
    prepare_judge,
)
from synthfaces.privacy.copies import find_copies
from synthfaces.privacy.gallery import SurveyedFaces
from synthfaces.privacy.gate import run_gate
from synthfaces.privacy.settings import GatePolicy, PrivacySettings
from synthfaces.privacy.survey import run_survey


class EmbeddedSet(NamedTuple):
    """A face set with the judge's unit embeddings of its rows, float32 (N, D)."""

    faceset: FaceSet
    # The files that it was imported from. None for a sampled set.
    source: Source | None
    embeddings: np.ndarray


class AuditResult(NamedTuple):
    """The summary of a verdict, the mask of the rows that passed, and the list of withheld files."""

    summary: Summary
    passed: np.ndarray
    withheld: pd.DataFrame


class SourceAuditor:
    """Surveys a source and calibrates one judge on it once, to audit any number of sets."""

    def __init__(
        self, real: EmbeddedSet, judge: Embedder, locator: FaceLocator, directory: Path, forgotten: Collection[str] = ()
    ) -> None:
        self.real, self.judge, self.locator = real, judge, locator
        self.faces = self._survey_dataset(real, directory, forgotten)
        self.paths = CalibrationPaths.from_directory(directory)
        self.judge_summary = prepare_judge(judge, self.faces, (real.embeddings, real.faceset.labels), self.paths)
        self.index = load_source_index(self.faces, real.embeddings, self.paths, judge.runtime.device)

    def _survey_dataset(self, dataset: EmbeddedSet, directory: Path, forgotten: Collection[str] = ()) -> SurveyedFaces:
        run_survey(dataset.source, dataset.faceset, forgotten, self.locator, directory / "survey")
        return SurveyedFaces([dataset.faceset.directory], [directory / "survey"])

    def audit_set(
        self,
        synthetic: EmbeddedSet,
        directory: Path,
        makers: Sequence[tuple[str, Embedder]] = (),
        obstacle: str | None = None,
        records: Path | None = None,
    ) -> AuditResult:
        """Audit an externally generated set under the default settings.

        Args:
            synthetic: The set to audit.
            directory: The directory for the files of each stage.
            makers: The recognizers that were used to generate the set, with their names.
            obstacle: The reason why the judge cannot clear the set, if there is one.
            records: The directory of the `VerdictHistory`. By default it is inside `directory`.
        """
        faces, embeddings = self._survey_dataset(synthetic, directory), synthetic.embeddings
        copies_path, matches_path, audit_path = (directory / name for name in ("inspection", "matches", "audit"))
        find_copies(faces, self.faces, self.judge.runtime.device).to_parquet(copies_path)
        portraits = find_class_portraits(synthetic.faceset, embeddings, self.real.faceset, self.real.embeddings)
        audit_arguments = self.index, self.paths.probes, PrivacySettings().percentile, matches_path, portraits
        summary = audit_survey(faces, embeddings, lambda: self.judge, *audit_arguments) | self.judge_summary
        same_model = find_same_model(makers, self.faces, self.real.embeddings)
        write_summary(audit_path, summary | {"judge": self.judge.kind, "same_model_as": same_model})
        inputs = {
            "name": "the set", "faceset": synthetic.faceset.directory, "own_survey": faces.surveys,
            "real": [self.real.faceset.directory], "surveys": self.faces.surveys,
            "inspection": [copies_path], "audits": [audit_path], "matches": [matches_path],
            "obstacle": obstacle, "independent": [] if obstacle else [self.judge.kind],
            "made_elsewhere": True, "is_imported": synthetic.source is not None, "is_base": False,
        }  # fmt: skip
        passed_path, withheld_path = directory / "passed.npy", directory / "withheld.csv"
        verdict = run_gate([inputs], GatePolicy(), records or directory / "records", passed_path, withheld_path)
        withheld = pd.read_csv(withheld_path, dtype={"name": str, "identity": str})
        return AuditResult(verdict, np.load(passed_path), withheld)
