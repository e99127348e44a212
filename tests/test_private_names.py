"""The names of real identities can neither be tested against forgotten.txt nor be published as groups."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from support import run_snakemake, write_files
from synthfaces.cli import main
from synthfaces.core.errors import StudyError
from synthfaces.core.faceset import GROUP_FIELD, FaceSet, write_faceset
from synthfaces.evaluation.filtering import drop_directory_groups
from synthfaces.io.sources.forgotten import FORGOTTEN_LIST, KEY_FILE, hash_name, is_forgotten
from synthfaces.study.fingerprints import write_fingerprints
from synthfaces.study.forgetting import add_forgotten, get_forgotten_digests, migrate_forgotten
from synthfaces.study.validation import load_study

CONFIG = {"datasets": {"real": {"path": "photos"}, "other": {"path": "other"}}}


@pytest.fixture
def study(tmp_path, monkeypatch):
    files = {"photos/Ann/1.png": b"", "photos/Bob/1.png": b"", "other/Ann/1.png": b""}
    monkeypatch.chdir(write_files(tmp_path, files | {"config.yaml": yaml.safe_dump(CONFIG).encode()}))
    return load_study(CONFIG)


def test_forget_writes_digests_that_depend_on_a_private_key(study):
    assert main(["forget", "real", "Ann"]) == main(["forget", "real", "Ann"]) == 0
    forgotten = set(get_forgotten_digests(study, "real"))
    assert (len(forgotten), is_forgotten("Ann", forgotten), is_forgotten("Bob", forgotten)) == (1, True, False)
    assert get_forgotten_digests(study, "other") == []
    assert KEY_FILE.stat().st_mode & 0o777 == 0o600
    assert hash_name("Ann") not in FORGOTTEN_LIST.read_text() + str(forgotten)

    first_digests = set(FORGOTTEN_LIST.read_text().splitlines()[1].split())
    FORGOTTEN_LIST.unlink()
    KEY_FILE.unlink()
    add_forgotten(study, "real", "Ann")
    assert first_digests.isdisjoint(FORGOTTEN_LIST.read_text().split())


@pytest.mark.parametrize(("key", "message"), [(None, "missing or unreadable"), ("00" * 32, "another key")])
def test_missing_or_wrong_key_fails_closed(study, capsys, key, message):
    add_forgotten(study, "real", "Ann")
    KEY_FILE.write_text(key) if key else KEY_FILE.unlink()
    with pytest.raises(StudyError, match=message):
        migrate_forgotten()
    assert main(["forget", "real", "Bob"]) == 1
    assert message in capsys.readouterr().err


def test_unkeyed_list_is_migrated_without_changing_params_or_stamps(study):
    digests = list(map(hash_name, ["real", "photos", "Ann"]))
    FORGOTTEN_LIST.write_text(f"# my note\n{' '.join(digests)}\n")
    write_fingerprints(study)
    stamp = Path("results/work/stamps/datasets/real")
    modified = stamp.stat().st_mtime_ns
    run_snakemake(Path.cwd(), "--dry-run", config=CONFIG)
    assert not [digest for digest in digests if digest in FORGOTTEN_LIST.read_text()]
    assert FORGOTTEN_LIST.read_text().startswith("# my note\n")
    assert (get_forgotten_digests(study, "real"), stamp.stat().st_mtime_ns) == ([digests[2]], modified)
    add_forgotten(study, "real", "Bob")
    assert [is_forgotten(name, get_forgotten_digests(study, "real")) for name in ("Ann", "Bob", "Cy")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "group_from", "is_public"),
    [("Ann/1/a.png", None, False), ("17", None, False), ("Ann/1/a.png", "folder 1", True), ("1/a.png", None, True)],
)
def test_stored_directory_groups_are_public_only_with_group_from(tmp_path, name, group_from, is_public):
    rows = [{"image": b"", "identity": "1", "name": name, "group": "Ann"}]
    write_faceset(tmp_path, rows, 16, [GROUP_FIELD], identity_from="folder 2")
    assert ("group" in drop_directory_groups(FaceSet(tmp_path), group_from)) == is_public


def test_directory_names_are_not_published_as_groups_for_new_or_existing_imports(orl_directory, tmp_path):
    for index, identity in enumerate(sorted((orl_directory / "test").iterdir())[:4]):
        (directory := tmp_path / f"fake/Realperson {index % 2}/{identity.name}").mkdir(parents=True)
        shutil.copy(min(identity.iterdir()), directory)
    rows = [{"image": b"", "identity": "1", "name": "Realperson/1/a.png", "group": "Realperson"}]
    write_faceset(tmp_path / "results/datasets/earlier", rows, 16, [GROUP_FIELD], identity_from="folder 2")
    settings = {"path": "fake", "synthetic": True, "identity_from": "folder 2", "check_labels": False}
    targets = [f"results/work/groups/{name}.json" for name in ("new", "earlier")]
    config = {"datasets": dict.fromkeys(["new", "earlier"], settings)}
    run_snakemake(tmp_path, *targets, "--cores", "1", config=config)
    facesets = [FaceSet(tmp_path / "results/datasets" / name) for name in ("new", "earlier")]
    assert ["group" in faceset.table for faceset in facesets] == [False, True]
    assert [json.loads((tmp_path / target).read_text())["rows"] for target in targets] == [[], []]
