"""Withdrawal of consent: the list of forgotten identities, and the deletion of everything derived from them.

The list is stored beside the config, so that it outlasts the results, and contains no name.
A line has keyed digests of the dataset's name, of its path, of the label, and of a constant that identifies the key.
A line that was converted from an unkeyed list also has the label's unkeyed digest, encrypted with the key. That digest
is in the params of finished jobs, which would run again if `get_forgotten_digests` returned another value for it.
"""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from synthfaces.core.errors import StudyError
from synthfaces.core.formats import EVENT_FILES, METADATA_KEY
from synthfaces.core.ownership import OwnershipEntry, OwnershipRecord
from synthfaces.core.settings import suggest_choice
from synthfaces.io.sources.forgotten import (
    DIGEST_LENGTH,
    FORGOTTEN_LIST,
    KEY_BYTES,
    KEYED_PREFIX,
    compute_keyed_digest,
    get_key_path,
    hash_name,
    is_forgotten,
    read_key,
)
from synthfaces.methods.datasets import GatedDataset, ImportedDataset
from synthfaces.study import paths
from synthfaces.study.lineage import ConfigNode, get_method, list_influences
from synthfaces.study.paths import UNFILTERED
from synthfaces.study.settings import Study
from synthfaces.study.user_files import BUILTIN_PATHS, resolve_config_path

HEADING = "# People whom `synthfaces forget` took out. These digests need the key in .synthfaces/forgotten.key."
UNKEYED_HEADING = "# People whom `synthfaces forget` took out: digests of"
DIGEST = f"[0-9a-f]{{{DIGEST_LENGTH}}}"
UNKEYED_LINE = re.compile(rf"({DIGEST}\s+){{1,2}}{DIGEST}")
KEYED_LINE = re.compile(rf"({KEYED_PREFIX}{DIGEST}\s+){{3}}{KEYED_PREFIX}{DIGEST}(\s+{DIGEST})?")

# Every result is deleted unless it is known to be independent of the identity. These directories contain no face, and
# the verdict history keeps copies withheld.
IMPERSONAL_DIRECTORIES = (
    paths.DOWNLOADS_DIRECTORY, paths.VERDICT_HISTORY_DIRECTORY, paths.FINGERPRINTS_DIRECTORY, paths.LINKS_DIRECTORY,
    paths.OWNERSHIP_DIRECTORY,
)  # fmt: skip
DATASET_FILES = (
    paths.FACESET, paths.DATASET_SUMMARY, paths.DATASET_REJECTIONS, paths.FILTER_DECISIONS, paths.MEASURES,
    paths.EDIT_DIRECTION,
)  # fmt: skip
WEIGHT_FILES = (paths.MODEL, paths.ONNX_MODEL, paths.CHECKPOINTS)
MODEL_FILES = (*WEIGHT_FILES, paths.TRAINING_SUMMARY, paths.TRAINING_VIEW)


def _get_dataset_digests(study: Study, dataset: str) -> list[str]:
    """Return the digests of the name and the path of `dataset`. One match suffices, so either may change."""
    path = resolve_config_path(study.get_dataset(dataset).path)
    return [hash_name(dataset.removesuffix(UNFILTERED)), hash_name(path)]


def _read_lines() -> list[str]:
    lines = (
        [line.strip() for line in FORGOTTEN_LIST.read_text("utf-8-sig").splitlines()] if FORGOTTEN_LIST.exists() else []
    )
    for number, line in enumerate(lines, 1):
        if KEYED_PREFIX in line and not line.startswith("#") and not KEYED_LINE.fullmatch(line):
            raise StudyError(
                f"{FORGOTTEN_LIST}, line {number} is damaged; restore it, or delete it and forget that identity again"
            )
    return lines


def _load_key(lines: list[str]) -> bytes:
    """Read the key, and check that it is the one of every keyed line."""
    key = read_key(path := get_key_path())
    if any(line.split()[3] != compute_keyed_digest(key, "key") for line in filter(KEYED_LINE.fullmatch, lines)):
        raise StudyError(
            f"{FORGOTTEN_LIST} was written with another key than {path}; restore the key that belongs to it"
        )
    return key


def _write_atomically(path: Path, text: str, mode: int) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.part")
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(path)


def _load_or_create_key(lines: list[str]) -> bytes:
    if not (path := get_key_path()).exists() and not any(map(KEYED_LINE.fullmatch, lines)):
        path.parent.mkdir(0o700, exist_ok=True)
        if not (gitignore := path.with_name(".gitignore")).exists():
            gitignore.write_text("*\n")
        _write_atomically(path, secrets.token_hex(KEY_BYTES), 0o600)
    return _load_key(lines)


def _apply_mask(key: bytes, keyed_digest: str, digest: str) -> str:
    """Encrypt or decrypt `digest`, by XOR with a pad that depends on `key` and on the label's `keyed_digest`."""
    pad = compute_keyed_digest(key, f"pad {keyed_digest}").removeprefix(KEYED_PREFIX)
    return f"{int(digest, 16) ^ int(pad, 16):0{DIGEST_LENGTH}x}"


def _format_line(key: bytes, digests: list[str]) -> str:
    return " ".join(compute_keyed_digest(key, digest) for digest in [*digests, "key"])


def _convert_line(key: bytes, line: str) -> str:
    if not UNKEYED_LINE.fullmatch(line):
        return HEADING if line.startswith(UNKEYED_HEADING) else line
    *dataset, label = line.split()
    encrypted = _apply_mask(key, compute_keyed_digest(key, label), label)
    return f"{_format_line(key, [dataset[0], dataset[-1], label])} {encrypted}"


def _write_lines(key: bytes, lines: list[str]) -> None:
    mode = FORGOTTEN_LIST.stat().st_mode & 0o777 if FORGOTTEN_LIST.exists() else 0o666
    _write_atomically(FORGOTTEN_LIST.resolve(), "".join(f"{_convert_line(key, line)}\n" for line in lines), mode)


def migrate_forgotten() -> None:
    """Replace the unkeyed lines of `FORGOTTEN_LIST` by keyed ones. Raises StudyError if the list lacks its key."""
    lines = _read_lines()
    if any(map(UNKEYED_LINE.fullmatch, lines)) and os.access(FORGOTTEN_LIST.resolve().parent, os.W_OK):
        _write_lines(_load_or_create_key(lines), lines)
    elif any(map(KEYED_LINE.fullmatch, lines)):
        _load_key(lines)


def get_forgotten_digests(study: Study, dataset: str) -> list[str]:
    """Return one digest for each forgotten identity of `dataset`, for `is_forgotten`."""
    lines, dataset_digests = _read_lines(), set(_get_dataset_digests(study, dataset))
    labels = {words[-1] for words in map(str.split, lines) if dataset_digests & set(words[:-1])}
    if keyed_lines := list(filter(KEYED_LINE.fullmatch, lines)):
        key = _load_key(lines)
        dataset_digests = {compute_keyed_digest(key, digest) for digest in dataset_digests}
        for name, path, label, _, *encrypted in map(str.split, keyed_lines):
            if dataset_digests & {name, path}:
                labels.add(_apply_mask(key, label, encrypted[0]) if encrypted else label)
    return sorted(labels)


def add_forgotten(study: Study, dataset: str, identity: str) -> None:
    """Add `identity` of `dataset` to `FORGOTTEN_LIST`, and create the key if there is none."""
    lines = _read_lines() or [HEADING]
    key = _load_or_create_key(lines)
    if not is_forgotten(identity, get_forgotten_digests(study, dataset)):
        lines.append(_format_line(key, [*_get_dataset_digests(study, dataset), hash_name(identity)]))
    _write_lines(key, lines)


def _metadata_lists_identity(path: Path, identity: str) -> bool:
    """Return whether the metadata of a weights file at or below `path` lists `identity` as training data."""
    # The Snakefile imports this module, and may have only Snakemake's own dependencies.
    from safetensors import SafetensorError, safe_open

    for file in path.rglob("*.safetensors") if path.is_dir() else [path]:
        with suppress(SafetensorError, OSError), safe_open(file, "numpy") as weights:
            metadata = json.loads((weights.metadata() or {}).get(METADATA_KEY, "{}"))
            if identity in metadata.get("classes", []) + metadata.get("further_people", []):
                return True
    return False


def _read_identities(study: Study, dataset: str) -> Iterator[str | None]:
    from synthfaces.core.faceset import FaceSet
    from synthfaces.io.sources.datasets import open_source

    settings = study.get_dataset(dataset)
    identity_from = settings.identity_from
    for directory in Path().glob(paths.FACESET.format(dataset=study.get_unfiltered_name(dataset))):
        with suppress(StudyError):
            yield from FaceSet(directory).identities
            identity_from = identity_from or FaceSet(directory).identity_from
    if settings.path not in BUILTIN_PATHS or Path(resolve_config_path(settings.path)).exists():
        source = open_source(Path(resolve_config_path(settings.path)), settings.root, identity_from)
        yield from (file.identity for file in source.files)


def check_identity_exists(study: Study, dataset: str, identity: str, absent: bool) -> None:
    """Raise StudyError unless `dataset` is imported and, without `absent`, has `identity`."""
    imported = [name for name, settings in study.datasets.items() if isinstance(settings, ImportedDataset)]
    if dataset not in imported:
        raise StudyError(f"'{dataset}' is not among the imported datasets; {suggest_choice(dataset, imported)}")
    if absent or is_forgotten(identity, get_forgotten_digests(study, dataset)):
        return
    labels = set(filter(None, _read_identities(study, dataset)))
    if identity not in labels and not _metadata_lists_identity(paths.CHECKPOINTS_DIRECTORY, identity):
        suggestion = "".join(f" Did you mean '{label}'?" for label in get_close_matches(identity, labels, n=1))
        raise StudyError(
            f"'{dataset}' has no identity '{identity}'.{suggestion} If its files are already removed, add --absent."
        )


def _walk_except(directory: Path, kept: set[Path], kept_parents: set[Path]) -> Iterator[Path]:
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if path in kept_parents:
            yield from _walk_except(path, kept, kept_parents)
        elif path not in kept and path.name != ".gitkeep":
            yield path


def _find_unaffected_paths(study: Study, dataset: str, identity: str) -> tuple[set[Path], list[Path]]:
    """Return the paths to keep, and the models among them whose training data the config no longer states."""
    path = resolve_config_path(study.get_dataset(dataset).path)
    imports = {
        name: resolve_config_path(data.path)
        for name, data in study.datasets.items()
        if isinstance(data, ImportedDataset)
    }
    sources = {ConfigNode("datasets", name) for name, own in imports.items() if own == path}

    def is_unaffected(section: str, name: str) -> bool:
        dependencies = list_influences(study, ConfigNode(section, name))
        if any(isinstance(get_method(study, node), GatedDataset) for node in dependencies):
            dependencies += [
                node for judge in study.gate_judges for node in list_influences(study, ConfigNode("recognizers", judge))
            ]
        return sources.isdisjoint(dependencies)

    kept, unlisted_models = set(IMPERSONAL_DIRECTORIES), []
    judges = [name for name in study.recognizers if is_unaffected("recognizers", name)]
    for name in (
        name + suffix for name in study.datasets if is_unaffected("datasets", name) for suffix in ("", UNFILTERED)
    ):
        kept |= {Path(template.format(dataset=name)) for template in DATASET_FILES}
        kept |= {Path(paths.EMBEDDINGS.format(dataset=name, judge=judge)) for judge in judges}

    for section, name in paths.list_stored_models():
        files = [Path(template.format(section=section, name=name)) for template in MODEL_FILES]
        node = ConfigNode(*(("datasets", name.rpartition("-")[0]) if section == "warm_starts" else (section, name)))
        if node.name in study.get_section(node.section):
            kept |= set(files) if is_unaffected(*node) else set()
        elif not any(_metadata_lists_identity(file, identity) for file in files):
            kept |= set(files)
            unlisted_models += [file for file in files[: len(WEIGHT_FILES)] if file.exists()]
    return kept, unlisted_models


class DeletionPlan(NamedTuple):
    """The files that forgetting an identity deletes, and those that it keeps."""

    # The paths of the record's entries to delete.
    recorded_paths: list[Path]
    # The same for display: a directory stands for its contents if all of them are deleted.
    displayed_paths: list[Path]
    # Models that stay although the config no longer states their training data.
    unlisted_models: list[Path]
    # Files that stay because the workflow did not write them, or because the config names them as inputs.
    foreign_files: list[str]


def plan_deletion(record: OwnershipRecord, study: Study, dataset: str, identity: str) -> DeletionPlan:
    """Return the results that may depend on `identity` of `dataset`. Nothing is deleted yet."""
    kept, unlisted_models = _find_unaffected_paths(study, dataset, identity)
    # These identify themselves, by a digest in their names or by our metadata, also if they were restored by hand.
    record.pending[paths.DECODED_DIRECTORY] = OwnershipEntry(paths.DECODED_DIRECTORY, paths.DECODED_CACHE_FILES)
    record.pending |= {
        path: OwnershipEntry(path, paths.CHECKPOINT_FILES) for path in paths.CHECKPOINTS_DIRECTORY.glob("*/*/")
    }
    for file in Path().glob(f"{paths.TRAINING_VIEW.format(section='*', name='*')}/*"):
        if re.fullmatch(EVENT_FILES, file.name):
            record.pending[file] = OwnershipEntry(file, "")
    for file in paths.CHECKPOINTS_DIRECTORY.glob("*/*/*.model.safetensors"):
        if _metadata_lists_identity(file, identity) and kept.isdisjoint(file.parents):
            record.pending[file] = OwnershipEntry(file, "")
    files = {
        path: record.classify_files(path) for path in record.list_paths() if kept.isdisjoint([path, *path.parents])
    }
    owned = {file for group in files.values() for file in [*group.owned, *group.caches]}
    plan = DeletionPlan(list(files), [], unlisted_models, [])
    for candidate in _walk_except(paths.RESULTS, kept, {parent for path in kept for parent in path.parents}):
        unrecorded = record.classify_files(candidate)
        foreign = [
            file
            for file in unrecorded.foreign + unrecorded.ignored
            if file not in owned and os.path.isfile(file) and os.path.getsize(file)
        ]
        deleted = [path for path, group in files.items() if group.owned and path.is_relative_to(candidate)]
        plan.displayed_paths.extend(deleted if foreign or not deleted else [candidate])
        plan.foreign_files.extend(foreign)
    return plan


def delete_traces(record: OwnershipRecord, plan: DeletionPlan) -> None:
    """Delete the workflow's files at `plan.recorded_paths`, and the directories that this leaves empty."""
    record.save_pending()
    run_logs = record.get_entry(paths.RUN_LOGS_DIRECTORY)
    for path in plan.recorded_paths:
        record.remove_files(path)
    for directory in sorted({parent for path in plan.recorded_paths for parent in path.parents[:-2]}, reverse=True):
        with suppress(OSError):
            directory.rmdir()
    if run_logs:
        # This entry marks the record as complete; see `load_record`.
        record.save_entry(run_logs)
