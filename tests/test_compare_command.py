"""Tests of `synthfaces compare`."""

import os

import pandas as pd
import pytest

from support import write_files
from synthfaces.cli import main
from synthfaces.cli.runner import archive_tables

EARLIER_TABLES = {
    "datasets.csv": b"dataset,images\n007,100\ngone,5\n",
    "separability.csv": b"dataset,judge,eer\n007,dlib,0.25\n007,r50,too few impostors\n",
    "rejected.csv": b"source,reason,images\n007,no face found,3\n007,unreadable,1\n",
}
PRESENT_TABLES = {
    "datasets.csv": b"dataset,images,face_rate\n007,100.0,0.9\n",
    "separability.csv": b"dataset,judge,eer\n007,r50,0.5\n007,dlib,0.125\n",
    "rejected.csv": b"source,reason,images\n007,unreadable,1\n007,no face found,3\n",
    "metric-mine.csv": b"dataset,judge,note\n=cmd(),dlib,a\n=cmd(),dlib,b\n",
}


@pytest.fixture
def tables_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "results/tables", EARLIER_TABLES)


def test_rows_are_paired_by_key_columns(tables_directory, capsys):
    archive_tables(tables_directory)
    write_files(tables_directory, PRESENT_TABLES)
    assert main(["compare"]) == 0
    cells = pd.read_csv("results/compared.csv", dtype=str, keep_default_na=False)
    assert set(cells.itertuples(index=False, name=None)) == {
        ("datasets", "007", "images", "100.0", "100.0", "0.0", "same"),
        ("datasets", "007", "face_rate", "", "0.9", "", "only present"),
        ("datasets", "gone", "images", "5.0", "", "", "only earlier"),
        ("separability", "007, dlib", "eer", "0.25", "0.125", "-0.125", "changed"),
        ("separability", "007, r50", "eer", "too few impostors", "0.5", "", "changed"),
        ("rejected", "007, no face found", "images", "3.0", "3.0", "0.0", "same"),
        ("rejected", "007, unreadable", "images", "1.0", "1.0", "0.0", "same"),
        ("metric-mine", "'=cmd(), dlib", "note", "", "a", "", "only present"),
        ("metric-mine", "'=cmd(), dlib (2)", "note", "", "b", "", "only present"),
    }
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "2 of the 5 figures that both have differ." in lines
    assert "separability 007, dlib eer 0.25 0.125 -0.125" in lines


def test_latest_archive_is_default_and_archiving_is_idempotent(tables_directory, capsys):
    for path in tables_directory, *tables_directory.iterdir():
        os.utime(path, (10**9, 10**9))
    archive_tables(tables_directory)
    archive_tables(write_files(tables_directory, PRESENT_TABLES))
    archive_tables(tables_directory)
    assert len(list(tables_directory.parent.glob("earlier/*"))) == 2
    main(["compare"])
    assert "0 of the 8 figures that both have differ." in capsys.readouterr().out


def test_rounding_error_is_not_a_change(tables_directory, capsys):
    archive_tables(write_files(tables_directory, {"kl.csv": b"dataset,kl\na,0.3\nb,0.3\n"}))
    write_files(tables_directory, {"kl.csv": b"dataset,kl\na,0.30000000000000004\nb,0.3000001\n"})
    main(["compare"])
    assert "1 of the 8 figures" in capsys.readouterr().out


def test_truncated_output_keeps_priority_columns(tables_directory, tmp_path, capsys):
    for directory, value in (tmp_path / "other/results/tables", 1), (tables_directory, 2):
        rows = "".join(f"set{index},{value}\n" for index in range(500))
        write_files(directory, {"datasets.csv": f"dataset,rejected\n{rows}".encode()})
        write_files(directory, {"verification.csv": f"recognizer,accuracy\nr50,0.{value}\n".encode()})
    main(["compare", "other"])
    stdout = capsys.readouterr().out
    assert len(stdout.splitlines()) <= 36
    assert "accuracy" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no run has replaced results/tables"),
        (["nowhere"], "nowhere contains no tables"),
        (["bad"], "bad/kl.csv is not"),
    ],
)
def test_missing_or_invalid_tables_are_reported(tables_directory, tmp_path, capsys, arguments, message):
    write_files(tmp_path / "bad", EARLIER_TABLES | {"kl.csv": b"\xff\xfe"})
    assert main(["compare", *arguments]) == 1
    assert message in capsys.readouterr().err
