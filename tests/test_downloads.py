"""Downloads and their cache, against a local mock server."""

import hashlib

import pytest

from server import serve_files
from support import run_snakemake
from synthfaces.core.errors import StudyError
from synthfaces.core.settings import Weights
from synthfaces.io.downloads import CATALOG, download_file
from synthfaces.study.user_files import get_download, get_download_name

BODY = b"weights" * 1000
FILES = {
    "/model.pt": BODY,
    "/cut.pt": BODY,
    "/busy": b"",
    "/drive": b"<!DOCTYPE html>",
    "/lab/face/resolve/main/model.safetensors": BODY,
}


@pytest.fixture
def mock_server(monkeypatch, tmp_path):
    with serve_files(FILES) as (base_url, requested_paths):
        for name, value in {
            "SYNTHFACES_CACHE": tmp_path / "cache",
            "HF_HOME": tmp_path / "hub",
            "HF_ENDPOINT": base_url,
        }.items():
            monkeypatch.setenv(name, str(value))
        yield base_url, requested_paths


def test_download_is_verified_and_cached(mock_server, tmp_path):
    base_url, requested_paths = mock_server
    for _ in range(2):
        download_file(f"{base_url}/model.pt", hashlib.sha256(BODY).hexdigest().upper(), tmp_path / "model")
    assert ((tmp_path / "model").read_bytes(), requested_paths) == (BODY, ["/model.pt"])


@pytest.mark.parametrize(
    ("path", "sha256", "cause"),
    [
        ("model.pt", "0" * 64, "has the sha256"),
        ("cut.pt", None, "could not be"),
        ("gone", None, "404"),
        ("busy", None, "empty response"),
        ("drive", None, "web page"),
    ],
)
def test_failed_download_leaves_no_file(mock_server, tmp_path, path, sha256, cause):
    with pytest.raises(StudyError, match=f"{path} .*{cause}"):
        download_file(f"{mock_server[0]}/{path}", sha256, tmp_path / "model")
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_download_rule_fetches_hub_repository(mock_server, tmp_path):
    target = f"results/downloads/{get_download_name(get_download(Weights(weights='lab/face')))}"
    run_snakemake(tmp_path, target, config={"recognizers": {"judge": {"weights": "lab/face"}}})
    assert (tmp_path / target).read_bytes() == BODY


def test_failed_download_stops_study_before_import(mock_server, tmp_path):
    config = {
        "datasets": {"orl": {"path": "orl:test"}},
        "recognizers": {"judge": {"weights": f"{mock_server[0]}/gone"}},
        "evaluation": {"judges": ["judge"]},
    }
    assert "404" in run_snakemake(tmp_path, "--cores", "1", config=config, check=False)
    assert not (tmp_path / "results/datasets/orl").exists()
    assert (tmp_path / "results/work/withdrawn").exists()


def test_local_paths_are_not_parsed_as_repositories(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for weights in "models/arcface", "other/model.pth", "dlib":
        assert get_download(Weights(weights=weights)) is None


def test_catalog_checksum_matches_file(shared):
    assert CATALOG["c3ae"].sha256 == hashlib.sha256((shared / "models/c3ae_imdb_v89.h5").read_bytes()).hexdigest()
