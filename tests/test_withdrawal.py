"""No change to a study may leave a stale verdict. The tests share one study and depend on their order."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from huggingface_hub import RepoCard

from support import run_snakemake
from synthfaces.core.faceset import FaceSet
from synthfaces.core.weights import write_weights
from synthfaces.training.batches import TrainingData

CONFIG = {
    "datasets": {"source": {"path": "source.zip"}, "theirs": {"path": "theirs", "derived_from": "source"}},
    "recognizers": {"dlib": {"weights": "dlib"}},
    "privacy": {"judges": ["dlib"]},
    "release": {"theirs": {"licence": "a | b <script>\n# [c](d)", "formats": ["recordio", "parquet"]}},
}
REAL_IDENTITY_NAME = "Jane Realperson"
MTIME_TRIGGER_FLAGS = ("--rerun-triggers", "mtime")


def write_source_archive(study, source_images):
    with zipfile.ZipFile(study / "source.zip", "w") as archive:
        for name, image_paths in source_images.items():
            for image_path in image_paths:
                archive.write(image_path, f"{name}/{image_path.name}")
    os.utime(study / "source.zip", (1e9, 1e9))


@pytest.fixture(scope="module")
def lfw_images(shared):
    return [sorted(directory.iterdir())[:2] for directory in sorted((shared / "faces/lfw/train").iterdir())]


@pytest.fixture(scope="module")
def source_images(orl_directory):
    return {
        directory.name: sorted(directory.iterdir())[:7:3] for directory in sorted((orl_directory / "train").iterdir())
    }


@pytest.fixture(scope="module")
def study(lfw_images, source_images, tmp_path_factory):
    """A finished release of `theirs`, whose identity 0 a later test adds to the source."""
    directory = tmp_path_factory.mktemp("study")
    for index, image_paths in enumerate(lfw_images[:60]):
        (directory / f"theirs/{index}").mkdir(parents=True)
        shutil.copy(image_paths[0], directory / f"theirs/{index}")
    write_source_archive(directory, source_images)
    run_snakemake(directory, "results/release/theirs", config=CONFIG)
    return directory


def read_card(study, name="theirs"):
    return json.loads((study / f"results/release/{name}/card.json").read_text())


def read_withheld_identities(study, name="theirs"):
    return {line.split(",")[1] for line in (study / f"results/private/matches/{name}.csv").read_text().splitlines()}


def run_forget(study, *arguments):
    command = [Path(sys.executable).with_name("synthfaces"), "forget", *arguments, "--configfile", "study.yaml"]
    return subprocess.run(command, cwd=study, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_card_names_model_and_escapes_text(study):
    text = (study / "results/release/theirs/README.md").read_text()
    assert r"| Licence | a \| b \<script\> \# \[c\](d) |" in text
    assert "| dlib | dlib's ResNet; weights: dlib | independent: may clear the set |" in text
    assert f"among those identities | {read_card(study)['gate']['remaining']:.1%} |" in text
    assert "| dlib | identities |" in text


def test_release_with_packed_formats_loads_with_hugging_face_datasets(study, tmp_path):
    directory = study / "results/release/theirs"
    program = "import datasets, sys; rows = datasets.load_dataset(sys.argv[1])['train']; print(len(rows), rows[-1])"
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", program, directory], env=environment, text=True)
    release = read_card(study)["release"]
    assert release["formats"] == ["recordio", "parquet"]
    assert output.startswith(f"{release['images']} ")
    assert "size=112x112" in output
    assert f"'label': {release['identities'] - 1}" in output
    assert RepoCard.load(directory / "README.md").data["license"] == "other"


def test_case_9_source_replaced_with_same_mtime_is_detected(study, source_images, lfw_images):
    assert "0" not in read_withheld_identities(study)
    write_source_archive(study, source_images | {REAL_IDENTITY_NAME: lfw_images[0]})
    run_snakemake(study, "results/release/theirs", *MTIME_TRIGGER_FLAGS)
    assert "0" in read_withheld_identities(study)
    assert (read_card(study)["gate"]["status"], read_card(study)["gate"]["copies"]) == ("partly cleared", 1)


def test_forget_with_typo_deletes_nothing(study):
    before = set(study.rglob("*"))
    assert "Did you mean 's12'?" in run_forget(study, "source", "ss12").stderr
    assert "did you mean 'source'?" in run_forget(study, "sorce", "s12").stderr
    assert "results/release" in run_forget(study, "source", "s12", "--dry-run").stdout
    assert set(study.rglob("*")) == before


def test_case_8_forget_removes_identity_and_still_withholds_its_copy(study, tmp_path):
    for name, classes in ("old", [REAL_IDENTITY_NAME, "s01"]), ("unrelated", ["somebody else"]):
        (directory := study / "results/checkpoints/generators" / name).mkdir(parents=True)
        write_weights(directory / "a.model.safetensors", "generator", {}, {"classes": classes})
    (cache_directory := tmp_path / "source").mkdir()
    (cache_directory / "notes.txt").write_text("mine")
    (study / "results/private/decoded").symlink_to(tmp_path)
    TrainingData([FaceSet(study / "results/datasets/source")], 16, 1, cache=study / "results/private/decoded")
    assert len(list(cache_directory.glob("[!.]*"))) == 3
    process = run_forget(study, "source", REAL_IDENTITY_NAME)
    assert list(cache_directory.glob("[!.]*")) == [cache_directory / "notes.txt"]
    assert "results/checkpoints/generators/unrelated" in process.stdout.split("Kept")[1], process.stderr
    assert [directory.name for directory in (study / "results/checkpoints/generators").iterdir()] == ["unrelated"]
    assert not (study / "results/release").exists()

    run_snakemake(study, "results/release/theirs")
    assert REAL_IDENTITY_NAME not in FaceSet(study / "results/datasets/source").identities
    files = [file for file in [*(study / "results").rglob("*"), study / "forgotten.txt"] if file.is_file()]
    assert not [file for file in files if REAL_IDENTITY_NAME.encode() in file.read_bytes()]
    assert "0" in read_withheld_identities(study)
    assert read_card(study)["release"]["images"] >= 50


def test_case_10_release_of_renamed_dataset_is_removed_even_if_run_fails(study):
    (study / "results/release/notes.txt").write_text("mine")
    (study / "empty").mkdir()
    datasets = {"source": {"path": "source.zip"}, "renamed": {"path": "empty", "derived_from": "source"}}
    run_snakemake(
        study, *MTIME_TRIGGER_FLAGS, config=CONFIG | {"datasets": datasets, "release": ["renamed"]}, check=False
    )
    assert [path.name for path in (study / "results/release").iterdir()] == ["notes.txt"]


def test_case_11_duplicate_key_is_an_error(tmp_path):
    lines = ["datasets:", "  theirs:", "    path: 'orl:test'", "    derived_from: a", "    derived_from: b"]
    (tmp_path / "study.yaml").write_text("\n".join(lines))
    assert "line 5: datasets.theirs.derived_from was given already, in line 4" in run_snakemake(tmp_path, check=False)
