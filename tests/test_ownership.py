"""The workflow deletes and overwrites only the files that its ownership record lists."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support import ROOT, run_snakemake, write_files
from synthfaces.cli import main
from synthfaces.cli.audit import open_audit_study
from synthfaces.core import ownership
from synthfaces.core.errors import StudyError
from synthfaces.privacy.withdrawal import withdraw_releases
from synthfaces.study.ownership import load_record, open_record, record_outputs, remove_output
from synthfaces.study.paths import PUBLIC_PAGES, RELEASES_DIRECTORY, RESULTS, TRAINING_VIEW_FILES
from synthfaces.training.events import EventLog

PLUGIN_SOURCE = b"""
import os
import signal
from pathlib import Path

from synthfaces.methods import DatasetMethod, register


@register("scripted")
class Scripted(DatasetMethod):
    def make(self, job):
        directory, rejections_path = job.dataset()
        directory.mkdir()
        (directory / "part-00000.parquet").write_text("tool")
        rejections_path.write_text("name,reason")
        if Path("kill").exists():
            os.killpg(0, signal.SIGKILL)
        if Path("interfere").exists():
            Path("results/datasets/made").mkdir(exist_ok=True)
            Path("results/datasets/made/notes.txt").write_text("user")
        return {}
"""
CONFIG = {
    "plugins": ["plugin.py"],
    "datasets": {"real": {"path": "photos"}, "made": {"method": "scripted"}},
    "recognizers": {"dlib": {"weights": "dlib"}},
}
TARGET = "results/datasets/made"
LOG_CONTENT = b"12:00:00 [make_dataset real] done\n"
# Files of commit ecc635a, with the contents that identify them as workflow outputs.
LEGACY_FILES = {
    "logs/datasets/real.log": LOG_CONTENT,
    "logs/embed/real/dlib.log": LOG_CONTENT,
    "logs/snakemake/2027-01-09_175258.log": b"Ann",
    "work/stamps/study": b"0123456789ab",
    "work/generators/gan.json": b'{"section": "generators", "name": "gan"}',
    "datasets/real/part-00000.parquet": b"Ann",
    "embeddings/real/dlib.npy": b"Ann",
    "private/shards/1of2/embeddings/real/dlib.npy": b"Ann",
    "private/surveys/real/thumbnails.bin": b"Ann",
    "private/lfw/train/Ann/Ann_0001.png": b"Ann",
    "private/chunks/real/0123456789ab/1of2/faces/part-00000.parquet": b"Ann",
    "private/training/generators/gan/samples-100-percent.jpg": b"Ann",
    "models/generators/gan.safetensors": b"Ann",
    "checkpoints/generators/gan/0123456789ab-a83388-5.safetensors": b"Ann",
    "report.html": b'Ann <p class="note">synthfaces report of <time',
    "tables/datasets.csv": b"dataset,identities,images,rejected\n",
    "tables/groups.csv": b"Ann",
    "earlier/2027-01-08_110933/datasets.csv": b"dataset,identities,images,rejected\n",
    "earlier/2027-01-08_110933/groups.csv": b"Ann",
    "figures/scores-dlib.pdf": b"Ann",
    "release/fake/card.json": b'{"synthfaces": "0.3.0", "name": "fake", "gate": {"basis": "old"}}',
    "release/fake/images/000000/000000_0001.png": b"Ann",
}
USER_FILES = dict.fromkeys(
    [
        "figures/thesis.pdf", "figures/scores-thesis.pdf", "tables/thesis.csv", "logs/thesis.log", "my_gan/weights.pt",
        "datasets/mine/part-00000.parquet", "embeddings/real/mine.npy", "models/generators/mine.safetensors",
        "checkpoints/generators/gan/notes.txt", "release/fake/images/notes.txt",
        "release/v1/images/000000/000000_0001.png",
    ],
    b"user",
) | {"release/v1/card.json": LEGACY_FILES["release/fake/card.json"]}  # fmt: skip


def read_files(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def write_config(directory, config):
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    shutil.copy(directory / "config.yaml", directory / "study.yaml")


def run_command(directory, *arguments):
    """Run `synthfaces` in a new process group, which the plug-in may kill."""
    command = [Path(sys.executable).with_name("synthfaces"), *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, start_new_session=True)


def write_directory_output(output, files):
    remove_output(output, is_directory=True)
    with record_outputs([output]) as locations:
        write_files(locations[output], files)


@pytest.fixture
def study(tmp_path, monkeypatch):
    directory = write_files(
        tmp_path / "study", {"plugin.py": PLUGIN_SOURCE, "photos/Ann/1.png": b"", "photos/Bob/1.png": b""}
    )
    write_config(directory, CONFIG)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path / "cache"))
    return directory


def test_run_and_snakemake_refuse_foreign_files_before_any_job(study):
    conflicting_files = ["figures/thesis.pdf", "tables/thesis.csv", "report.html", "logs/tables.log"]
    files = dict.fromkeys(
        [*conflicting_files, "release/v1/images/a.png", "my_gan/weights.pt", "figures/.DS_Store"], b"user"
    )
    write_files(study / "results", files)
    result = run_command(study, "run")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    for output in result.stderr, run_snakemake(study, "--no-hooks", check=False):
        assert [name for name in files if f"results/{name}" in output] == conflicting_files
    assert files.items() <= read_files(study / "results").items()
    assert not (study / "results/logs/withdraw.log").exists()


def test_input_inside_an_output_is_refused(study):
    write_files(study, {f"{TARGET}/Ann/1.png": b"user"})
    config = CONFIG | {"datasets": CONFIG["datasets"] | {"real": {"path": f"{TARGET}/Ann"}}}
    assert f"datasets.real.path: {TARGET}/Ann overlaps {TARGET}" in run_snakemake(
        study, TARGET, config=config, check=False
    )
    assert read_files(study / TARGET) == {"Ann/1.png": b"user"}


@pytest.mark.fresh_interpreter
def test_killed_and_copied_study_resumes_and_keeps_later_foreign_files(study):
    """The plug-in kills its process group, which includes the command only without the fork server."""
    (study / "kill").touch()
    assert run_command(study, "run", TARGET, "--nolock").returncode == -9
    (study / "kill").unlink()
    copy = shutil.copytree(study, study.with_name("copy"), copy_function=shutil.copy)
    write_files(copy / TARGET, {"notes.txt": b"user", ".DS_Store": b"cache"})
    assert f"{TARGET}/notes.txt" in run_command(copy, "run", TARGET).stderr
    (copy / TARGET / "notes.txt").unlink()
    run_snakemake(copy, TARGET)
    assert read_files(copy / TARGET)["part-00000.parquet"] == b"tool"
    assert [path.name for path in (copy / "results/datasets").iterdir()] == ["made"]

    write_files(copy / TARGET, {"notes.txt": b"user"})
    run_snakemake(copy, TARGET, "--delete-all-output")
    assert read_files(copy / TARGET) == {"notes.txt": b"user", ".snakemake_timestamp": b""}


def test_file_added_during_a_module_run_survives_the_cleanup_and_other_rules_are_unaffected(study):
    snakefile = f"""
module faces:
    snakefile: "{ROOT}/workflow/Snakefile"
    config: config
use rule * from faces as faces_*
rule user_rule:
    output: "results/user.txt"
    shell: "echo new >> {{output}}"
"""
    write_files(study, {"interfere": b"", "Snakefile": snakefile.encode(), "results/user.txt": b"old"})
    run_snakemake(study, TARGET, "results/user.txt", "--force", "--keep-going", root=study, check=False)
    assert f"{TARGET}/notes.txt" in (study / "results/logs/datasets/made.log").read_text()
    assert read_files(study / "results/datasets") == {"made/notes.txt": b"user"}
    assert (study / "results/user.txt").read_text() == "new\n"


def test_forget_in_legacy_results_deletes_exactly_the_workflows_files(study, capsys):
    datasets = {"real": {"path": "photos"}, "fake": {"path": "results/datasets/mine", "derived_from": "real"}}
    write_config(study, {"datasets": datasets, "generators": {"gan": {"train_on": "real"}}})
    before = read_files(write_files(study / "results", LEGACY_FILES | USER_FILES))
    assert main(["forget", "real", "Ann", "--dry-run"]) == 0
    assert read_files(study / "results") == before
    assert "results/my_gan/weights.pt" in capsys.readouterr().out.partition("Kept, as your own")[2]

    assert main(["forget", "real", "Ann"]) == 0
    after = read_files(study / "results")
    assert {name for name in after if not name.startswith("ownership/")} == {*USER_FILES, "work/stamps/study"}
    assert not [name for name, content in after.items() if b"Ann" in content]


def test_withdrawal_in_legacy_results_removes_only_the_workflows_files(study):
    before = read_files(write_files(RESULTS, LEGACY_FILES | USER_FILES))
    withdraw_releases(load_record(), {"fake": "new"}, RELEASES_DIRECTORY, PUBLIC_PAGES)
    expected = {name for name in LEGACY_FILES if name.startswith(("release", "figures", "report"))}
    assert before.keys() - read_files(RESULTS).keys() == expected


def test_files_with_output_names_are_foreign_if_no_job_ran(study):
    names = ["report.html", "tables/datasets.csv", "figures/quality.png", "datasets/real/part-00000.parquet"]
    write_files(RESULTS, dict.fromkeys(names, b"user") | {"work/stamps/study": b"0123456789ab"})
    assert len(load_record().find_foreign_files(RESULTS / name for name in names)) == len(names)
    write_files(RESULTS, {"work/stamps/study": b"my notes"})
    with pytest.raises(StudyError, match="results/work/stamps/study"):
        load_record()


def test_outdated_release_that_is_an_input_is_not_withdrawn(study):
    write_directory_output(release := RESULTS / "release/old", {"images/1.png": b"tool"})
    withdraw_releases(open_record(inputs=[release / "images"]), {}, RELEASES_DIRECTORY, PUBLIC_PAGES)
    assert read_files(release) == {"images/1.png": b"tool"}
    withdraw_releases(open_record(inputs=[study]), {}, RELEASES_DIRECTORY, PUBLIC_PAGES)
    assert not release.exists()


def test_replaced_file_of_equal_size_is_foreign_and_directory_looks_outdated(study):
    write_directory_output(tables := RESULTS / "tables", {"a.csv": b"tool", "b.csv": b"tool"})
    write_files(tables, {"a.csv": b"user", ".snakemake_timestamp": b"", ".gitkeep": b"", "Thumbs.db": b"faces"})
    assert open_record().find_foreign_files([tables]) == ["results/tables/a.csv"]
    remove_output(tables, is_directory=True)
    assert set(read_files(tables)) == {"a.csv", ".snakemake_timestamp", ".gitkeep"}
    assert (tables / ".snakemake_timestamp").stat().st_mtime == 0


def test_large_output_has_one_small_entry_without_file_names(study):
    file_count = ownership.MAX_HASHED_FILES + 1
    write_directory_output(
        output := RESULTS / "private/lfw/train", {f"Ann/{index}.png": b"" for index in range(file_count)}
    )
    (entry,) = read_files(RESULTS / "ownership").values()
    assert (b"Ann" in entry, len(entry) < 25 * file_count) == (False, True)
    assert len(open_record().classify_files(output).owned) == file_count


def test_newer_record_format_is_refused(study):
    write_directory_output(RESULTS / "tables", {"a.csv": b"tool"})
    (file,) = (RESULTS / "ownership").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": ownership.FORMAT_VERSION + 1}))
    with pytest.raises(StudyError, match="upgrade synthfaces"):
        remove_output(RESULTS / "tables", is_directory=True)


def test_compare_overwrites_only_its_own_file(study, capsys):
    write_files(RESULTS, {"tables/datasets.csv": b"dataset,images\nreal,1\n"})
    assert main(["compare", "."]) == main(["compare", "."]) == 0
    write_files(RESULTS, {"compared.csv": b"user"})
    assert main(["compare", "."]) == 1
    assert "results/compared.csv" in capsys.readouterr().err
    assert (RESULTS / "compared.csv").read_bytes() == b"user"


@pytest.mark.parametrize("name", ["figures/thesis.pdf", "report.html", ".audit/results/notes.txt"])
def test_audit_refuses_foreign_files_in_an_earlier_audits_directory(study, capsys, name):
    with open_audit_study(output_directory := study / "audit"):
        pass
    write_files(output_directory, {name: b"user"})
    assert main(["audit", "photos/Ann", "photos/Bob", "--out", "audit"]) == 1
    assert name.removesuffix("/notes.txt") in capsys.readouterr().err
    assert (output_directory / name).read_bytes() == b"user"


@pytest.mark.parametrize("keeps_record", [True, False])
def test_forget_deletes_event_files_of_a_training_and_keeps_the_users(study, keeps_record):
    write_config(study, {"datasets": {"real": {"path": "photos"}}, "generators": {"gan": {"train_on": "real"}}})
    directory = RESULTS / "private/training/generators/gan"
    if keeps_record:
        load_record().save_pending()
        open_record().claim_path(directory, TRAINING_VIEW_FILES)
    write_files(directory, user_files := {"events.out.tfevents.1.host.2.0": b"user"})
    EventLog(directory, [{"images": 8, "seconds": 1.0, "loss": 1.0}]).close()
    assert len(open_record().classify_files(directory).owned) == keeps_record
    assert main(["forget", "real", "Ann"]) == 0
    assert read_files(directory) == user_files
