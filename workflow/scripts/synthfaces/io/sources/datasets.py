"""Opens a dataset in any supported format."""

from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import pyarrow.parquet as pq

from synthfaces.core.errors import StudyError, UnusableImageError
from synthfaces.core.faceset import FaceSet
from synthfaces.core.formats import METADATA_KEY
from synthfaces.io.sources.archives import expand_archives, open_tree
from synthfaces.io.sources.files import (
    ARCHIVE_EXTENSIONS,
    RECORD_LISTS,
    FileEntry,
    FileRange,
    FileTree,
    LabelColumn,
    Source,
    SourceFile,
    detect_file_format,
    open_directory_tree,
    read_file,
)
from synthfaces.io.sources.labels import apply_labels, find_column, get_distinct_values, rank_identity_columns
from synthfaces.io.sources.lists import ImageList, apply_record_list, read_dataset_json, read_with_sidecar_files
from synthfaces.io.sources.packs import read_faceset, read_parquet, read_recordio
from synthfaces.io.sources.text_tables import is_image_name

# A pack or shards take precedence over fewer loose images than this, such as a README's examples. The second limit is
# low because an archive is often stored beside its extracted images.
MAX_IMAGES_BESIDE_PACK = 100
MAX_IMAGES_BESIDE_SHARDS = 4


def read_source(path: Path, root: str | None = None) -> Source:
    """Read the files and label columns of a dataset, without assigning identities.

    Args:
        path: A directory, an archive, a RecordIO pack, a Parquet file, a `dataset.json` or an image list.
        root: The base of the relative paths in an image list, by default the list's directory.
    """
    try:
        match "directory" if path.is_dir() else detect_file_format(path):
            case "directory" | "zip" | "tar":
                return _read_tree(path, open_tree(path))
            case "recordio":
                return _read_pack(_list_with_companions(path), path.name, path.parent)
            case "parquet":
                return _read_shards(path, {path.name: _list_with_companions(path)[path.name]}, path.parent)
            case "json":
                return read_dataset_json(open_directory_tree(path.parent), path.name, str(path))
            case "pickle":
                raise StudyError(f"{path} is a pickle. A verification .bin belongs under benchmarks, not datasets")
    except UnusableImageError as error:
        raise StudyError(f"{path}: the dataset's metadata file is unusable: {error}") from error
    return ImageList(path, root).to_source()


def open_source(
    path: Path, root: str | None = None, identity_from: str | None = None, group_from: str | None = None
) -> Source:
    """Read a dataset, and assign identities from `identity_from`, or by default from the best declared column."""
    source = replace(read_source(path, root), path=path)
    best_column = next((column for column in rank_identity_columns(source) if column.is_declared), None)
    identity = find_column(source, identity_from, str(path)) if identity_from else best_column
    return apply_labels(source, identity, find_column(source, group_from, str(path)) if group_from else None, str(path))


def _list_with_companions(path: Path) -> FileTree:
    """List `path` with the index and record lists beside it."""
    names = [path.name, f"{path.stem}.idx", *(name.format(path.stem) for name in RECORD_LISTS)]
    files = [file for name in names if (file := path.with_name(name)).is_file()]
    return {file.name: FileEntry(partial(read_file, file), partial(FileRange.from_path, file)) for file in files}


def _read_tree(path: Path, tree: FileTree) -> Source:
    def find_by_suffix(*suffixes: str) -> list[str]:
        return [name for name in tree if name.lower().endswith(suffixes)]

    if manifests := [name for name in find_by_suffix("dataset.json") if PurePosixPath(name).name == "dataset.json"]:
        return read_dataset_json(tree, manifests[0], f"{path}/{manifests[0]}")
    # A release has its images under images/, and may repeat them in other formats.
    for prefix in (name.removesuffix("card.json") for name in find_by_suffix("card.json")):
        if images := [name for name in tree if name.startswith(f"{prefix}images/")]:
            files = [SourceFile(name, None, tree[name].read) for name in images]
            column = LabelColumn("identity", [name.split("/")[-2] for name in images])
            return Source(files, [column], is_packed=True, is_native=True)
    image_count = sum(map(is_image_name, tree))
    if (packs := find_by_suffix(".rec")) and image_count < MAX_IMAGES_BESIDE_PACK:
        if len(packs) > 1 and len(packs := find_by_suffix("train.rec")) != 1:
            raise StudyError(f"{path} contains several .rec files; set 'path' to one of them")
        return _read_pack(tree, packs[0], path)
    if (shards := find_by_suffix(".parquet")) and image_count < MAX_IMAGES_BESIDE_SHARDS:
        return _read_shards(path, {name: tree[name] for name in shards}, path)
    if (archives := find_by_suffix(*ARCHIVE_EXTENSIONS)) and image_count < MAX_IMAGES_BESIDE_SHARDS:
        if all((path / name).is_file() for name in archives):
            return _read_tree(path, expand_archives(path, tree))
        if not image_count:
            raise StudyError(f"{path} contains the nested archive {archives[0]}; extract the outer one")
    return read_with_sidecar_files(tree, str(path))


def _read_pack(tree: FileTree, name: str, directory: Path) -> Source:
    """Read a RecordIO pack. If all records have one label, a list beside the pack may give the identities."""
    pack_path = PurePosixPath(name)
    index = tree.get(str(pack_path.with_suffix(".idx")))
    pack = read_recordio(tree[name].open_range(), index.read() if index else None, f"{directory}/{name}")
    for list_name in (str(pack_path.with_name(pattern.format(pack_path.stem))) for pattern in RECORD_LISTS):
        if list_name in tree and len(get_distinct_values(pack.columns[0])) == 1:
            return apply_record_list(pack, tree[list_name].read(), f"{directory}/{list_name}")
    return pack


def _read_shards(path: Path, shards: FileTree, directory: Path) -> Source:
    first_shard = directory / next(iter(shards))
    try:
        is_top_level = first_shard.parent == directory
        is_native = is_top_level and METADATA_KEY.encode() in (pq.read_metadata(first_shard).metadata or {})
    except (OSError, ValueError):
        is_native = False
    return read_faceset(FaceSet(path)) if is_native else read_parquet(shards, str(directory))
