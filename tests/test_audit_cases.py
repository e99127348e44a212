"""Runs the cases of audit_cases.py in one process, and as slow tests through the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from audit_cases import BUILDERS, LfwFaces
from gating import AuditedSource, CachedEmbedder, CachedLocator, name_by_identity, write_directory
from synthfaces.core.runtime import Runtime
from synthfaces.io.models.embedder import Embedder
from synthfaces.privacy.outcomes import FOUND, INCONCLUSIVE, NO_SIGN

JUDGE = "models/edgeface_xs.safetensors"
MISALIGNED_PROFILES = [
    "129/profile_04.jpg", "236/profile_02.jpg", "106/profile_04.jpg", "014/profile_02.jpg", "057/profile_03.jpg",
]  # fmt: skip
parametrize_cases = pytest.mark.parametrize("build_case", BUILDERS, ids=lambda builder: builder.__name__[6:])


@pytest.fixture(scope="module")
def faces(shared):
    return LfwFaces(shared)


@pytest.fixture(scope="module")
def locator(runtime):
    return CachedLocator(runtime)


@pytest.fixture(scope="module")
def source_directory(faces, tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("source"), faces.source)


@pytest.fixture(scope="module")
def source(source_directory, shared, locator):
    return AuditedSource(source_directory, CachedEmbedder(shared / JUDGE, Runtime.create("cpu", "auto")), locator)


def assert_listed(case, withheld, unsearched):
    reported = withheld[withheld["finding"].isin(["copy", "likely match"])]
    assert [prefix for prefix in case.expected_matches if not reported["name"].str.startswith(prefix).any()] == []
    assert reported["name"].str.startswith(tuple(case.expected_matches)).all()
    assert withheld[["reason", "score", "real_picture"]].notna().all(axis=None)
    assert unsearched["name"].tolist() == case.unsearched


@parametrize_cases
def test_audit_gives_expected_outcome_and_lists(build_case, faces, source, tmp_path):
    case = build_case(faces)
    if case.real:
        source = AuditedSource(write_directory(tmp_path, case.real), source.judge, source.locator)
    verdict = source.run_gate(write_directory(tmp_path, case.synthetic), check_labels=False)
    assert verdict["outcome"] == case.outcome, verdict["sentence"]
    unsearched_paths = {source.work_directory / "survey/unsearched.csv", *tmp_path.glob("*/survey/unsearched.csv")}
    assert_listed(case, verdict["withheld"], pd.concat(map(pd.read_csv, unsearched_paths)))
    assert not verdict["passed"] & {name.split("/")[0] for name in case.expected_matches}


@pytest.mark.slow
@parametrize_cases
def test_command_gives_expected_outcome_and_lists(build_case, faces, source_directory, shared, tmp_path):
    case = build_case(faces)
    real = write_directory(tmp_path, case.real) if case.real else source_directory
    output_directory = (tmp_path if case.real else source_directory.parent) / "audit"
    arguments = [real, write_directory(tmp_path, case.synthetic), "--judge", shared / JUDGE, "--out", output_directory]
    process = subprocess.run(
        [Path(sys.executable).with_name("synthfaces"), "audit", *arguments],
        env=os.environ | {"SYNTHFACES_CACHE": str(tmp_path / "cache")}, capture_output=True, text=True,
    )  # fmt: skip
    assert process.returncode == {NO_SIGN: 0, FOUND: 3, INCONCLUSIVE: 4}[case.outcome], process.stdout + process.stderr
    assert process.stdout.startswith(case.outcome.upper())
    assert all(name in process.stdout for name in case.unsearched)
    assert len((process.stdout + process.stderr).splitlines()) <= 40
    sharing, leakage = (pd.read_csv(output_directory / f"tables/{name}.csv").iloc[0] for name in ("sharing", "leakage"))
    assert sharing["outcome"] == leakage["outcome"] == case.outcome
    assert (sharing["may_be_shared"] == "yes") == (leakage["status"] == "cleared") == (case.outcome == NO_SIGN)
    assert case.outcome.capitalize() in (output_directory / "report.html").read_text()
    unsearched = pd.concat(map(pd.read_csv, output_directory.glob("private/surveys/*/unsearched.csv")))
    assert_listed(case, pd.read_csv(output_directory / "private/matches/synthetic.csv"), unsearched)


def test_misaligned_nonmated_profiles_raise_no_false_alarm(faces, shared, locator, tmp_path):
    """EdgeFace-S scores these crops up to 0.88 with each other."""
    profiles = [shared / "faces/cfp/images" / name for name in MISALIGNED_PROFILES]
    real = dict(list(faces.source.items())[:30]) | name_by_identity("profile", [[path] for path in profiles[:3]])
    judge = Embedder(shared / "models/edgeface_s_gamma_05.pt", Runtime.create("cpu", "auto"))
    source = AuditedSource(write_directory(tmp_path, real), judge, locator, aligned=True)
    synthetic = faces.nonmated | name_by_identity("other", [[path] for path in profiles[3:]])
    verdict = source.run_gate(write_directory(tmp_path, synthetic), aligned=True)
    withheld_profiles = verdict["withheld"][verdict["withheld"]["name"].str.startswith("other")]
    assert verdict["outcome"] != FOUND
    assert (len(withheld_profiles), withheld_profiles["score"].min() > 0.7) == (2, True)
