"""Recognises the results of the versions that kept no ownership record, up to commit ecc635a.

The layouts below are frozen: they describe those versions, and do not follow the current rules. A file counts as theirs
only if it has the exact name that a job gave it, and if a log, a summary or its own content shows that the job ran.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from string import Formatter

from synthfaces.core.formats import is_own_export
from synthfaces.core.ownership import CACHE_FILES, OwnershipEntry, walk_files

DIGEST = "[0-9a-f]{12}"
CHECKPOINT_FILES = rf"\.?{DIGEST}-\w+-\d+(\.model)?\.safetensors(\.part)?|\.ranks/(task|outcome)"
TRAINING_VIEW_FILES = r"curves\.(csv|png)|samples-\d{3}-percent\.jpg"
CHUNK_FILES = rf"{DIGEST}/\.?\d+(of|-)\d+(-kept)?/.*"
DECODED_CACHE_FILES = rf"[^/]+/({DIGEST}-\d+\.decoded[^/]*|\.\d+\.lock)"
LOG_START = rb"\d\d:\d\d:\d\d \[\w+[ \]]"
SECTIONS = "generators|recognizers|quality|warm_starts"
# The paths of logs and summaries, without their suffix, from which the names of the config's nodes are read.
NAME_SOURCES = (
    r"(logs|work)/datasets/(?P<dataset>[^/]+)",
    r"(logs|work)/benchmarks/(?P<benchmark>[^/]+)",
    rf"(logs|work)/(?P<model>({SECTIONS})/[^/]+)",
    r"(logs/supplied|work/names)/(?P<supplied>[^/]+/[^/]+)",
    r"(logs|work)/(embed|separability|audit|link)/[^/]+/(?P<judge>[^/]+)",
    r"(logs/verify|work/verification)/(?P<judge>[^/]+)/[^/]+",
    r"(logs/calibrate|work/calibration)/(?P<gallery>[^/]+)/(?P<judge>[^/]+?)(\.model)?",
    r"(logs|work)/metrics/(?P<metric>[^/]+)/[^/]+/[^/]+",
    r"logs/quality/[^/]+/(?P<algorithm>[^/]+)",
)
SHARDED_FILES = (
    "work/datasets/{dataset}.json", "private/rejected/datasets/{dataset}.csv", "directions/{dataset}.npz",
    "embeddings/{dataset}/{judge}.npy", "measures/{dataset}.parquet", "work/inspection/{dataset}.parquet",
    "work/search/{dataset}/{judge}.parquet",
)  # fmt: skip
FILES = (
    "private/filtering/{dataset}.csv", "private/matches/{dataset}.csv", "private/pairs/{dataset}.csv",
    "work/gate/{dataset}.npy", "work/gate/{dataset}.json", "work/groups/{dataset}.json",
    "scores/datasets/{dataset}/{judge}.parquet", "work/separability/{dataset}/{judge}.json",
    "work/link/{dataset}/{judge}.json", "work/resemblance/{dataset}/{judge}.json",
    "work/audit/{dataset}/{judge}.parquet", "work/audit/{dataset}/{judge}.json",
    "work/metrics/{metric}/{dataset}/{judge}.json", "work/quality/{dataset}/{algorithm}.npy",
    "work/calibration/{gallery}/{judge}.npz", "work/calibration/{gallery}/{judge}.probes.npz",
    "work/calibration/{gallery}/{judge}.extra.npy", "work/calibration/{gallery}/{judge}.model.json",
    "benchmarks/{benchmark}/pairs.csv", "private/rejected/benchmarks/{benchmark}.csv",
    "work/benchmarks/{benchmark}.json", "scores/benchmarks/{benchmark}/{judge}.csv",
    "work/verification/{judge}/{benchmark}.json", "work/overlap/{benchmark}/{dataset}/{judge}.json",
    "models/{model}.safetensors", "work/{model}.json", "private/names/{supplied}.csv", "work/names/{supplied}.json",
    "work/realism.json", "work/symface.json", "work/withdrawn", "private/orl/pairs.txt", "private/lfw/pairs.txt",
)  # fmt: skip
PARTS = r"part-\d{5}\.parquet"
FIGURES = (
    r"(side_by_side|identities|quality|quality_examples|comparison-{benchmark}|(samples|rejected)-{dataset}"
    r"|(scores|det|link|leakage|edc|mated)-{judge}"
    r"|curves-(warm_start|generators|decoders|deformers|recognizers|quality))\.(png|pdf)"
)
TABLES = (
    "(ablation|averages|benchmark_groups|comparison|datasets|edc|edits|filtering|group_spread|groups|kl|leakage|link"
    "|mates|names|parents|quality|realism|rejected|selection|separability|sharing|side_by_side|tar|targets|training"
    r"|unseen|verification|metric-{metric})\.csv"
)
RELEASE_FILES = (
    rf"(images|full_size)/(\d{{6}})/\2_\d+\.png|parquet/{PARTS}|recordio/(train\.rec|train\.idx|property)"
    r"|metadata\.csv|pairs\.txt|verification\.bin|README\.md|card\.json|SHA256SUMS"
)
CORPUS_FILES = r"([^/]+)/\1_\d{4}\.(pgm|png)"
FACESET_FILES = rf"(\d+-\d+/faces/)?{PARTS}|\d+-\d+/records\.parquet"
DIRECTORIES = {
    "benchmarks/{benchmark}/faces": PARTS,
    "private/surveys/{dataset}": rf"extra/{PARTS}|thumbnails\.bin|index\.npz|coverage\.json|unsearched\.csv",
    "private/supplied/{supplied}": r"{dataset}\.np[yz]",
    "scores/quality": r"{algorithm}\.parquet",
    "figures": FIGURES,
    "private/figures": FIGURES,
    **dict.fromkeys(
        map("private/{}".format, ["orl/train", "orl/test", "lfw/train", "lfw/test", "lfw/more"]), CORPUS_FILES
    ),
}
Names = dict[str, set[str]]


def _starts_with(file: Path, pattern: bytes) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return bool(re.match(pattern, stream.read(200)))
    return False


def _read_json(file: Path) -> dict[str, object]:
    with suppress(OSError, ValueError):
        return content if isinstance(content := json.loads(file.read_bytes()), dict) else {}
    return {}


def _is_summary(file: Path) -> bool:
    """A job's summary repeats its wildcards, the last of which is in the file's name."""
    summary = _read_json(file)
    return file.stem.removesuffix(".model") in [summary.get(key) for key in ("dataset", "name", "benchmark", "judge")]


def _find_logs(root: Path) -> list[Path]:
    return [file for file in root.glob("logs/**/*.log") if _starts_with(file, LOG_START)]


def _find_names(roots: list[Path]) -> Names:
    names: Names = defaultdict(set)
    for root in roots:
        for file in [*_find_logs(root), *filter(_is_summary, root.glob("work/**/*.json"))]:
            for source in NAME_SOURCES:
                match = re.fullmatch(source, file.relative_to(root).with_suffix("").as_posix())
                for key, name in match.groupdict().items() if match else ():
                    names[key].add(name)
    for dataset in names["dataset"]:
        names["algorithm"] |= {file.stem for file in (roots[0] / "work/quality" / dataset).glob("*.npy")}
    names["algorithm"] |= {name.removeprefix("quality/") for name in names["supplied"]}
    return names


def _expand_template(root: Path, template: str, names: Names) -> Iterator[Path]:
    keys = [key for _, key, _, _ in Formatter().parse(template) if key]
    for values in product(*(names[key] for key in keys)):
        if (path := root / template.format_map(dict(zip(keys, values, strict=True)))).exists():
            yield path


def _match_files(directory: Path, pattern: str, names: Names) -> OwnershipEntry:
    """`pattern` is a regular expression in which `{key}` stands for any of `names[key]`."""
    pattern = re.sub(r"\{([a-z]+)\}", lambda key: f"(?:{'|'.join(map(re.escape, names[key[1]])) or '(?!)'})", pattern)
    return OwnershipEntry.from_files(
        directory, list(filter(OwnershipEntry(directory, pattern).owns_file, walk_files(directory)))
    )


def _find_files(results: Path, roots: list[Path], names: Names) -> Iterator[Path]:
    for root, template in [*product(roots, SHARDED_FILES), *product([results] if any(names.values()) else [], FILES)]:
        yield from _expand_template(root, template, names)
    yield from filter(is_own_export, _expand_template(results, "models/{model}.onnx", names))
    yield from (file for file in results.glob("downloads/*") if re.match(f"{DIGEST}-", file.name))
    for page in results / "report.html", results / "private/report.html":
        if page.is_file() and re.search(rb'<p class="note">synthfaces [^<]* of <time', page.read_bytes()):
            yield page
    if _starts_with(results / "compared.csv", b"table,row,column,earlier,present,difference,change"):
        yield results / "compared.csv"


def _find_directories(results: Path, roots: list[Path], names: Names) -> Iterator[tuple[Path, str]]:
    for root in roots:
        yield from ((path, FACESET_FILES) for path in _expand_template(root, "datasets/{dataset}", names))
    has_run = any(names.values()) or _find_logs(results)
    for template, pattern in DIRECTORIES.items() if has_run else ():
        yield from ((path, pattern) for path in _expand_template(results, template, names))
    for tables in results / "tables", *results.glob("earlier/????-??-??_??????"):
        if _starts_with(tables / "datasets.csv", b"dataset,identities,images,rejected"):
            yield tables, TABLES
    for release in results.glob("release/*/"):
        card = _read_json(release / "card.json")
        # A copy that the user keeps under another name has the original's card. A killed job has left only its log.
        is_complete = "synthfaces" in card and card.get("name") == release.name
        log = results / f"logs/release/{release.name}.log"
        if is_complete or (not card and _starts_with(log, LOG_START) and not log.read_bytes().endswith(b"] done\n")):
            yield release, RELEASE_FILES


def find_legacy_entries(results: Path) -> Iterator[OwnershipEntry]:
    """Yield ownership entries for the files in `results` that a version without an ownership record wrote."""
    roots = [results, *results.glob("private/shards/*of*/")]
    names = _find_names(roots)
    for file in _find_files(results, roots, names):
        yield from [OwnershipEntry.from_files(file, [str(file)])] if file.is_file() else []
    for directory, pattern in _find_directories(results, roots, names):
        if (entry := _match_files(directory, pattern, names)).fingerprints:
            yield entry
    for root in roots:
        yield from (OwnershipEntry(log, "") for log in _find_logs(root))
        chunks = results / "private/chunks" if root == results else root / "chunks"
        yield from (OwnershipEntry(path, CHUNK_FILES) for path in chunks.glob("*/"))
    checkpoints = {path.relative_to(path.parents[1]) for path in results.glob("checkpoints/*/*/")}
    yield from (OwnershipEntry(results / "checkpoints" / model, CHECKPOINT_FILES) for model in checkpoints)
    for model in {*checkpoints, *map(Path, names["model"])}:
        yield OwnershipEntry(results / "private/training" / model, TRAINING_VIEW_FILES)
    if (results / "private/decoded").exists():
        yield OwnershipEntry(results / "private/decoded", DECODED_CACHE_FILES)


def find_foreign_stamps(results: Path) -> list[str]:
    """Return the files in work/stamps that hold no fingerprint. The workflow writes there before any job is known."""
    files, pattern = map(Path, walk_files(results / "work/stamps")), rb'[0-9a-f]*$|\{("[0-9a-f]{64}"|\})'
    return [str(file) for file in files if not (CACHE_FILES.fullmatch(file.name) or _starts_with(file, pattern))]
