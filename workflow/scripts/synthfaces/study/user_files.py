"""The user's files that a study reads: its config file, the paths and downloads in it, and supplied results.

The checks yield one message per problem, for `study.validation`.
"""

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from synthfaces.alignment.settings import ImageSourceSettings
from synthfaces.core.errors import StudyError
from synthfaces.core.hashing import hash_file, hash_value
from synthfaces.core.settings import File, Settings, Weights
from synthfaces.io.downloads import CATALOG, LFW, CatalogEntry
from synthfaces.io.sources.files import detect_file_format
from synthfaces.methods.base import SuppliedMethod
from synthfaces.methods.datasets import ImportedDataset
from synthfaces.study import paths
from synthfaces.study.lineage import ConfigNode, get_method, list_nodes, list_references
from synthfaces.study.settings import BenchmarkSettings, Study

# Config paths such as `orl:train`, which stand for outputs of the rules `unpack` and `unpack_more`.
BUILTIN_PATHS = {
    f"{corpus}:{split}": paths.CORPUS[split].format(corpus=corpus)
    for corpus, splits in {"orl": ("train", "test", "pairs"), "lfw": ("train", "test", "pairs", "more")}.items()
    for split in splits
}
# The models that are installed with the environment, and their licences.
PACKAGED_MODELS = {"dlib": "CC0 1.0 (Davis King)", "mtcnn": "MIT (facenet-pytorch)"}
FILE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt", ".onnx", ".safetensors", ".h5", ".bin", ".tar")
YAML_MERGE_TAG = "tag:yaml.org,2002:merge"


class PathSubstitute(NamedTuple):
    """The absolute path that replaces a config's. A placeholder is an empty file in place of `image_count` images."""

    path: Path
    is_placeholder: bool = False
    image_count: int = 0


# By config value. It is empty except during the dry run of `cli.placeholders`.
PATH_SUBSTITUTES: dict[str, PathSubstitute] = {}


def is_placeholder(path: str | None) -> bool:
    """Return whether the config value `path` resolves to a placeholder, whose content cannot be checked."""
    return path in PATH_SUBSTITUTES and PATH_SUBSTITUTES[path].is_placeholder


def resolve_config_path(path: str) -> str:
    """Return the file system path for the config value `path`."""
    if path in PATH_SUBSTITUTES:
        return str(PATH_SUBSTITUTES[path].path)
    return BUILTIN_PATHS.get(path) or os.path.normpath(Path(path).expanduser())


def _is_hub_repository(name: str) -> bool:
    """Return whether `name` is `owner/name`, without a file suffix and without a local directory `owner`."""
    matches = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith(FILE_SUFFIXES)
    return bool(matches) and not Path(name).parent.is_dir()


def get_download(model: Weights) -> CatalogEntry | None:
    """Return the download that provides `model`, or None if it is local or packaged."""
    name = model.weights
    if name in CATALOG:
        return CATALOG[name]._replace(sha256=model.sha256 or CATALOG[name].sha256)
    if name.startswith(("http://", "https://", "hf://")):
        return CatalogEntry(name, "not stated", model.sha256)
    return CatalogEntry(f"hf://{name}", "not stated", model.sha256) if _is_hub_repository(name) else None


def get_download_name(download: CatalogEntry) -> str:
    """Return a file name that is unique to the address and checksum of `download`."""
    stem = re.sub(r"[^\w.-]", "_", download.url.split("?")[0].rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return f"{hash_value([download.url, download.sha256])}-{stem[-60:]}"


def get_download_file(download: CatalogEntry) -> str:
    """Return the path at which the workflow stores `download`."""
    return paths.DOWNLOAD.format(download=get_download_name(download))


def get_pretrained_models(study: Study) -> dict[str, Weights]:
    """Return every pretrained model by its config key."""
    models: dict[str, object] = {
        "detector": study.detector,
        "evaluation.features": study.evaluation.features,
        "quality.pose": study.quality.pose,
        "quality.age": study.quality.age,
    }
    for node in list_nodes(study):
        models[str(node)] = method = get_method(study, node)
        models |= {f"{node}.{key}": model for key, model in method.get_model_settings().items()}
    return {config_key: model for config_key, model in models.items() if isinstance(model, Weights)}


def get_weights_file(model: Weights) -> str | None:
    """Return the path of the weights of `model`, or None if they are packaged."""
    if download := get_download(model):
        return get_download_file(download)
    return None if model.weights in PACKAGED_MODELS else resolve_config_path(model.weights)


def list_downloads(study: Study) -> dict[str, CatalogEntry]:
    """Return the downloads that a job of `study` may need, by file name."""
    downloads = [*map(get_download, get_pretrained_models(study).values()), *LFW.values()]
    return {get_download_name(download): download for download in downloads if download}


def get_licence(model: Weights) -> str:
    """Return the licence of `model`: the configured one, or else that of its catalog entry or package."""
    download = get_download(model)
    return model.licence or (download.licence if download else PACKAGED_MODELS.get(model.weights, "not stated"))


def is_packaged(config_key: str, model: Weights) -> bool:
    """Return whether `model` is the packaged model that the setting `config_key` accepts."""
    return model.weights == {"detector": "mtcnn", "recognizers": "dlib"}.get(config_key.split(".")[0])


def _get_local_models(study: Study) -> dict[str, Weights]:
    models = get_pretrained_models(study).items()
    return {key: model for key, model in models if not is_packaged(key, model) and not get_download(model)}


def _get_config_entries(study: Study) -> dict[str, Settings]:
    entries = {str(node): get_method(study, node) for node in list_nodes(study)} | {"lfw": study.lfw}
    return entries | {f"benchmarks.{name}": benchmark for name, benchmark in study.benchmarks.items()}


def list_config_paths(study: Study) -> Iterator[tuple[str, str, File]]:
    """Yield the config key, the value and the `File` annotation of each local path in the config."""
    for config_key, settings in _get_config_entries(study).items():
        for key, mark in settings.get_marked_fields(File).items():
            if (name := getattr(settings, key)) and name not in BUILTIN_PATHS:
                yield f"{config_key}.{key}", name, mark
    yield from (
        (f"{config_key}.weights", model.weights, File()) for config_key, model in _get_local_models(study).items()
    )


def escape_input(path: str) -> str:
    """Return `path`, or a symlink to it if it contains a brace, which Snakemake would parse as a wildcard."""
    return str(paths.LINKS_DIRECTORY / hash_value(str(Path(path).absolute()))) if "{" in path else path


def unescape_input(path: str) -> Path:
    """Invert `escape_input`, for messages and for access to neighboring files."""
    return Path(path).readlink() if Path(path).parent == paths.LINKS_DIRECTORY else Path(path)


def write_input_links(study: Study) -> None:
    """Create the symlinks that `escape_input` returns for the paths in the config."""
    for path in (resolve_config_path(value) for _, value, _ in list_config_paths(study)):
        if "{" in path and not (link := Path(escape_input(path))).is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(path).absolute())


def check_paths_exist(study: Study) -> Iterator[str]:
    """Check that each path exists, is a file where one is required, and does not contain the results."""
    for config_key, name, mark in list_config_paths(study):
        path, key = Path(resolve_config_path(name)).absolute(), config_key.rpartition(".")[2]
        if not path.exists():
            matches = get_close_matches(name, {*CATALOG, *PACKAGED_MODELS} - {name}, n=1) if key == "weights" else []
            yield f"{config_key}: {path} does not exist" + "".join(f"; did you mean '{match}'?" for match in matches)
        elif path.is_dir() and not mark.folder:
            yield f"{config_key}: {path} is not a file"
        elif key == "path" and (path / paths.RESULTS == paths.RESULTS.absolute() or path in Path.cwd().parents):
            yield f"{config_key}: {path} contains the result directory; move the images to a separate directory"


def _get_source_kind(name: str) -> str:
    if name in BUILTIN_PATHS or (path := Path(resolve_config_path(name))).is_dir():
        return "folder"
    return detect_file_format(path)


def _check_unpaired_benchmark(study: Study, config_key: str, benchmark: BenchmarkSettings) -> Iterator[str]:
    """Check a benchmark that has `held_out_of` or `protocol: ijb`, and therefore no pair list."""
    dataset = study.get_dataset(benchmark.held_out_of) if benchmark.held_out_of else None
    used_keys = {"path", "held_out_of", "part_of"} if dataset else {"path", "protocol", "size"}
    protocol = "held_out_of" if dataset else "protocol: ijb"
    for key in sorted(benchmark.model_dump(exclude_defaults=True).keys() - used_keys):
        yield f"{config_key}.{key}: this has no effect with {protocol}; remove it"
    if dataset and dataset.path != benchmark.path:
        yield f"{config_key}.path: held_out_of takes its dataset's photos; remove path"
    if dataset and not dataset.hold_out:
        yield f"{config_key}.held_out_of: '{benchmark.held_out_of}' sets nobody aside; set its hold_out, such as 0.2"


def check_source_formats(study: Study) -> Iterator[str]:
    """Check that the format of each dataset and benchmark agrees with its other keys."""
    for config_key, settings in _get_config_entries(study).items():
        if not isinstance(settings, ImageSourceSettings) or any(map(is_placeholder, [settings.path, settings.root])):
            continue
        kind = _get_source_kind(settings.path)
        if settings.root and kind != "list":
            yield f"{config_key}.root: requires an image list as path, but got {settings.path}; remove root"
        elif settings.root and _get_source_kind(settings.root) not in ("folder", "zip", "tar"):
            yield f"{config_key}.root: {settings.root} is not a directory or an archive"
        if not isinstance(settings, BenchmarkSettings):
            continue
        if settings.held_out_of or settings.protocol == "ijb":
            yield from _check_unpaired_benchmark(study, config_key, settings)
        elif kind == "pickle" and settings.group_from:
            yield f"{config_key}.group_from: a verification .bin has no groups; remove group_from"
        elif (kind == "pickle") == bool(settings.pairs):
            yield (
                f"{config_key}.pairs: {settings.path} has its own pairs; remove pairs"
                if settings.pairs
                else f"{config_key}.pairs: this key is needed, since {settings.path} is not a verification .bin. "
                "For IJB, set protocol: ijb"
            )


def check_checksums(study: Study) -> Iterator[str]:
    """Check the `sha256` of each local model. Downloads are verified by their job."""
    for config_key, model in _get_local_models(study).items():
        if not model.sha256 or is_placeholder(model.weights):
            continue
        if (actual := hash_file(Path(resolve_config_path(model.weights)))) != model.sha256.lower():
            yield f"{config_key}.sha256: {model.weights} has the sha256 {actual}, not {model.sha256}"


def list_supplied_nodes(study: Study) -> list[ConfigNode]:
    """Return the recognizers and quality algorithms whose results an external program supplies."""
    return [node for node in list_nodes(study) if isinstance(get_method(study, node), SuppliedMethod)]


def list_external_datasets(study: Study) -> list[str]:
    """Return the datasets whose images an external program can open: the imported and the released ones."""
    return [name for name, data in study.datasets.items() if isinstance(data, ImportedDataset) or name in study.release]


def list_covered_datasets(study: Study, method: Any) -> list[str]:
    """Return the datasets for which the recognizer or quality algorithm `method` has results."""
    if not isinstance(method, SuppliedMethod):
        return list(study.datasets)
    return list(dict.fromkeys(method.datasets or list_external_datasets(study)))


def list_scorers(study: Study, dataset: str) -> list[str]:
    """Return the recognizers that score `dataset`."""
    return [name for name in study.scorers if dataset in list_covered_datasets(study, study.recognizers[name])]


def list_quality_algorithms(study: Study, dataset: str) -> list[str]:
    """Return the quality algorithms that score `dataset`."""
    return [name for name, spec in study.quality.algorithms.items() if dataset in list_covered_datasets(study, spec)]


def get_source_directory_name(study: Study, dataset: str) -> str | None:
    """Return the name of the directory to which the image names of `dataset` are relative, or None if released."""
    settings = study.get_dataset(dataset)
    return (
        None if dataset in study.release else Path(resolve_config_path(settings.root or settings.path)).absolute().name
    )


def check_supplied_results(study: Study) -> Iterator[str]:
    """Check that supplied results cover usable datasets, and are not used instead of a runnable recognizer."""
    for node in list_supplied_nodes(study):
        if not (datasets := list_covered_datasets(study, get_method(study, node))):
            yield f"{node}: supplied results require an imported or released dataset, and the study has none"
        for name in datasets:
            if name not in list_external_datasets(study):
                yield f"{node}.datasets: '{name}' is neither imported nor released, so it has no image files"
        if node.section == "quality" and datasets and not set(datasets) & set(study.compared_datasets):
            yield f"{node}: none of its datasets is among quality.datasets, so its scores would not be used"
    uses = [
        (f"{node}.{key}", target.name)
        for node in list_nodes(study)
        for key, target, _ in list_references(study, get_method(study, node))
        if target.section == "recognizers"
    ]
    uses += [("privacy.judges", name) for name in study.privacy.judges or []]
    for config_key, name in [*uses, ("evaluation.baseline", study.evaluation.baseline or "")]:
        if name in study.matchers:
            yield f"{config_key}: expected a runnable recognizer, but '{name}' has only supplied results"


def _find_duplicate_keys(node: yaml.Node | None, prefix: str, visited: set[int]) -> Iterator[str]:
    if id(node) in visited or not isinstance(node, yaml.CollectionNode):
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for entry in node.value:
        key, value = entry if isinstance(node, yaml.MappingNode) else (None, entry)
        if not isinstance(key, yaml.ScalarNode) or key.tag == YAML_MERGE_TAG:
            yield from _find_duplicate_keys(value, prefix, visited)
            continue
        if key.value in lines:
            yield f"line {key.start_mark.line + 1}: {prefix}{key.value} was given already, in line {lines[key.value]}"
        lines.setdefault(key.value, key.start_mark.line + 1)
        yield from _find_duplicate_keys(value, f"{prefix}{key.value}.", visited)


def check_config_file(path: Path) -> None:
    """Raise StudyError if `path` is not UTF-8 YAML, or repeats a key, which the parser would silently overwrite."""
    try:
        text = path.read_text("utf-8")
        # JSON is valid YAML, except that it may contain tabs.
        root = yaml.compose(text.expandtabs() if text.lstrip().startswith("{") else text, yaml.SafeLoader)
    except UnicodeDecodeError as error:
        raise StudyError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        marks = {mark.line + 1: None for mark in (error.context_mark, error.problem_mark) if mark}
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise StudyError(f"{path}, line {' to '.join(map(str, marks))}: this is not valid YAML: {problem}") from error
    except yaml.YAMLError as error:
        raise StudyError(f"{path} is not valid YAML: {error}") from error
    if problems := list(_find_duplicate_keys(root, "", set())):
        raise StudyError("\n  ".join([f"{path} has duplicate keys:", *problems]))
