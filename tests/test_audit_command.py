"""Tests of `synthfaces audit`."""

import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from PIL import Image

from support import write_files
from synthfaces.cli import main
from synthfaces.cli.audit import build_audit_config, format_match_counts, open_audit_study
from synthfaces.core.weights import write_weights
from synthfaces.study.lineage import get_config_blocking_reason
from synthfaces.study.validation import load_study

COMMAND = [sys.executable, "-c", "from synthfaces.cli import main; raise SystemExit(main())"]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"real/a/1.jpg": b"", "fake/a/1.jpg": b""}))
    return tmp_path


def copy_identities(identity_directories, destination, images_per_identity):
    for directory in identity_directories:
        images = sorted(directory.iterdir())[:images_per_identity]
        write_files(destination / directory.name, {image.name: image.read_bytes() for image in images})


def test_match_counts_separate_copies_likely_and_possible_matches():
    verdict = {
        "images": 400, "additional_faces": 0, "source_pictures": 655, "copies": 3, "likely_matches": 2,
        "possible_matches": 8, "chance_matches": 4.6, "possible_excess": False, "unsearched_own_files": 0,
        "too_poor": 0, "not_upright": 0, "withheld_earlier": 0,
    }  # fmt: skip
    lines = format_match_counts(verdict)
    assert [line.split()[:2] for line in lines[1:]] == [["3", "copies"], ["2", "likely"], ["8", "possible"]]
    assert lines[3].endswith("within chance: strangers would give about 5")


def test_judge_trained_by_synthfaces_cannot_clear(working_directory):
    write_weights(working_directory / "trained.safetensors", "recognizer", {"weight": torch.zeros(1)}, {})

    def find_blocking_reason(judge):
        config = build_audit_config("real", "fake", judge, working_directory / "results")
        return get_config_blocking_reason(load_study(config), "synthetic")

    assert "trained on the same people" in find_blocking_reason("trained.safetensors")
    assert find_blocking_reason("dlib") is find_blocking_reason("edgeface-s") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["real", "fkae"], "fkae does not exist"),
        (["real", ""], "An empty path does not exist"),
        (["real", "real/"], "overlap"),
        (["real/a", "real"], "overlap"),
        (["real", "fake", "--out", "fake/audit"], "inside fake"),
        (["real", "fake", "--out", "study"], "study contains files that no audit wrote"),
        (["real", "fake", "--out", "study/release/set/card.json"], "is a file"),
        (["real", "fake", "--judge", "r50.onnx"], "or edgeface-s; got 'r50.onnx'"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_write(working_directory, capsys, arguments, message):
    paths_before = set(write_files(working_directory, {"study/release/set/card.json": b"{}"}).rglob("*"))
    assert main(["audit", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert set(working_directory.rglob("*")) == paths_before


def test_audit_directory_rejects_study_and_concurrent_audit(working_directory, capsys):
    # The stamp is what `plan` writes, and does not count as a study's results.
    with open_audit_study(write_files(working_directory / "results", {"work/stamps/study": b""})):
        assert main(["audit", "real", "fake"]) == main(["run"]) == 1
        assert (working_directory / "results/.audit/results").resolve() == working_directory / "results"
    stderr = capsys.readouterr().err
    assert "another audit is writing" in stderr
    assert "contains the results of `synthfaces audit`" in stderr


@pytest.mark.fresh_interpreter
def test_audit_reports_planted_copy_in_at_most_40_lines(orl_directory, tmp_path):
    real, synthetic, output_directory = tmp_path / "real photos", tmp_path / "{fake}", tmp_path / "an audit"
    identities = sorted((orl_directory / "test").iterdir())
    copy_identities(identities[:4], real, images_per_identity=3)
    copy_identities(identities[4:7], synthetic, images_per_identity=2)
    original = min(real.glob("*/*"))
    write_files(synthetic, {"=planted/1.pgm": b"", "README.txt": b"Synthetic faces."})
    shutil.copyfile(original, synthetic / "=planted/1.pgm")
    Image.new("L", (99, 99)).save(synthetic / identities[4].name / "blank.png")

    # The command redirects file descriptors, so only a subprocess shows what reaches a pipe.
    process = subprocess.run(
        [*COMMAND, "audit", real.name, synthetic.name, "--out", output_directory.name],
        cwd=tmp_path, env=os.environ | {"SYNTHFACES_CACHE": str(tmp_path / "cache")}, capture_output=True, text=True,
    )  # fmt: skip
    lines = [" ".join(line.split()) for line in process.stdout.splitlines()]
    assert (process.returncode, lines[0]) == (3, "REAL PEOPLE FOUND in {fake}"), process.stderr
    assert len(lines) + len(process.stderr.splitlines()) <= 40
    assert " jobs done, " in process.stderr
    assert {"1 copies", "1 not"} <= {" ".join(line.split()[:2]) for line in lines}
    paths = dict(line.split(": ") for line in lines[-4:])
    assert all((tmp_path / path).is_file() for path in paths.values())
    first_match = pd.read_csv(tmp_path / paths["List of matches"]).iloc[0]
    expected = ["'=planted/1.pgm", "copy", str(original.relative_to(real))]
    assert list(first_match[["name", "finding", "real_picture"]]) == expected
    assert {path.name for path in tmp_path.iterdir()} == {real.name, synthetic.name, output_directory.name, "cache"}
