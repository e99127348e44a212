"""Small files whose content changes when a source does, or anything on which a verdict depends.

Snakemake checks only the mtime of a directory itself, and with some flags it ignores params. It always reruns a job
whose input is newer, so these files are inputs of the jobs that they invalidate.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import hash_library, hash_value
from synthfaces.io.sources.files import (
    RECORD_LISTS,
    detect_file_format,
    is_system_file,
    is_tool_directory,
    walk_directory,
)
from synthfaces.io.sources.lists import ImageList
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.study import lineage
from synthfaces.study.forgetting import get_forgotten_digests
from synthfaces.study.lineage import ConfigNode
from synthfaces.study.paths import STUDY_FINGERPRINT, UNFILTERED, get_fingerprint_file
from synthfaces.study.settings import Study
from synthfaces.study.user_files import BUILTIN_PATHS, resolve_config_path


def _walk_source(path: Path, root: str | None) -> Iterator[tuple[str, str | Path]]:
    kind = "folder" if path.is_dir() else detect_file_format(path)
    if kind != "folder":
        yield path.name, path
    if kind in ("folder", "json"):
        yield from walk_directory(path if kind == "folder" else path.parent)
    elif kind == "recordio":
        yield "index", path.with_suffix(".idx")
        lists = (path.with_name(name.format(path.stem)) for name in RECORD_LISTS)
        yield from ((file.name, file) for file in lists if file.exists())
    elif root and os.path.isfile(resolve_config_path(root)):
        yield "root", resolve_config_path(root)
    elif kind == "list":
        # The import job reports an invalid list.
        with contextlib.suppress(StudyError):
            image_list = ImageList(path, root and resolve_config_path(root))
            listed_files = ((name, image_list.base / name) for name in image_list.names)
            yield from walk_directory(image_list.base) if image_list.searches_root else listed_files


def _digest_files(path: str, files: Iterable[tuple[str, str | Path]]) -> str:
    hasher = hashlib.sha256(path.encode())
    for name, file in files:
        try:
            status = os.stat(file)
            hasher.update(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0".encode())
        except (OSError, ValueError):
            hasher.update(f"{name}\0".encode())
    return hasher.hexdigest()[:16]


def compute_source_fingerprint(path: str, root: str | None = None) -> str:
    """Return a digest of the name, size, mtime and ctime of each file of a source. No copy preserves the ctime."""
    return _digest_files(path, () if path in BUILTIN_PATHS else _walk_source(Path(resolve_config_path(path)), root))


def compute_hidden_files_fingerprint(path: str) -> str:
    """Return the same digest for the hidden files of a source, which the audit reads and the import ignores."""
    location = Path(resolve_config_path(path))
    if path in BUILTIN_PATHS or not (location.is_dir() or detect_file_format(location) == "json"):
        return ""
    files = walk_directory(location if location.is_dir() else location.parent, is_excluded=is_tool_directory)
    hidden = ((name, file) for name, file in files if any(map(is_system_file, name.split("/"))))
    # A file manager rewrites this one whenever it shows a directory.
    return _digest_files(path, ((name, file) for name, file in hidden if not name.endswith(".DS_Store")))


def _compute_verdict_fingerprint(study: Study, dataset: str, sources: dict[str, str]) -> str:
    """Return a digest of everything on which the verdict on `dataset` depends."""
    judges = [ConfigNode("recognizers", judge) for judge in study.gate_judges]
    related = lineage.list_related_datasets(study, dataset)
    roots = [ConfigNode("datasets", name.removesuffix(UNFILTERED)) for name in related] + judges
    nodes = {node for root in roots for node in lineage.list_influences(study, root)}
    return hash_value(
        [
            {str(node): lineage.get_method(study, node).model_dump(mode="json") for node in nodes},
            {node.name: sources.get(node.name) for node in nodes if node.section == "datasets"},
            [study.privacy.model_dump(mode="json"), study.gate_judges, study.seed, study.detector.weights],
            hash_library(),
        ]
    )


def _write_if_changed(path: str, text: str, backdate_new: bool = False) -> None:
    file = Path(path)
    if (existed := file.exists()) and file.read_text() == text:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    if backdate_new and not existed:
        os.utime(file, (0, 0))


def write_fingerprints(study: Study) -> None:
    """Rewrite each fingerprint file of `study` whose content has changed."""
    imported = {name: dataset for name, dataset in study.datasets.items() if isinstance(dataset, ImportedDataset)}
    sources = {
        name: hash_value([compute_source_fingerprint(d.path, d.root), get_forgotten_digests(study, name)])
        for name, d in imported.items()
    }
    for name, text in sources.items():
        # A new file must not invalidate the results of a version that wrote no fingerprints.
        _write_if_changed(
            get_fingerprint_file("datasets", name), text, backdate_new=not get_forgotten_digests(study, name)
        )
    for name, benchmark in study.benchmarks.items():
        pairs = benchmark.pairs and compute_source_fingerprint(benchmark.pairs)
        dependencies: list[object] = [compute_source_fingerprint(benchmark.path, benchmark.root), pairs]
        if dataset := benchmark.held_out_of:
            dependencies += [sources[dataset], imported[dataset].get_hashed_settings()]
        _write_if_changed(get_fingerprint_file("benchmarks", name), hash_value(dependencies), backdate_new=True)
    inventories = {
        name: hash_value([sources[name], compute_hidden_files_fingerprint(d.path)]) for name, d in imported.items()
    }
    for name, text in inventories.items():
        _write_if_changed(get_fingerprint_file("inventories", name), text)
    verdicts = {
        name: _compute_verdict_fingerprint(study, name, inventories)
        for name in study.synthetic_datasets
        if study.get_ungated_name(name) == name
    }
    for name, text in verdicts.items():
        _write_if_changed(get_fingerprint_file("verdicts", name), text)
    _write_if_changed(
        STUDY_FINGERPRINT, hash_value([verdicts, {name: study.get_ungated_name(name) for name in study.release}])
    )
