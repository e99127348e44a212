"""Every path under `results/`, relative to the study's working directory.

Files that jobs read and write are format strings, whose fields are the wildcards of the rules. Snakemake reruns a job
whose input paths have changed, so a path that changes here invalidates the results of finished studies.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from synthfaces.core.formats import EVENT_FILES
from synthfaces.core.shards import Shard

if TYPE_CHECKING:
    from synthfaces.study.settings import Study

# A filtered dataset is first made unfiltered, under its name with this suffix.
UNFILTERED = "@unfiltered"

RESULTS = Path("results")
PRIVATE = RESULTS / "private"
WORK = RESULTS / "work"

# Downloads, and the datasets behind `orl:` and `lfw:`.
DOWNLOADS_DIRECTORY = RESULTS / "downloads"
DOWNLOAD = f"{DOWNLOADS_DIRECTORY}/{{download}}"
CORPUS = {
    "train": "results/private/{corpus}/train",
    "test": "results/private/{corpus}/test",
    "pairs": "results/private/{corpus}/pairs.txt",
    "more": "results/private/{corpus}/more",
}

# Datasets.
FACESET = "results/datasets/{dataset}"
DATASET_SUMMARY = "results/work/datasets/{dataset}.json"
DATASET_REJECTIONS = "results/private/rejected/datasets/{dataset}.csv"
EDIT_DIRECTION = "results/directions/{dataset}.npz"
EMBEDDINGS = "results/embeddings/{dataset}/{judge}.npy"
MEASURES = "results/measures/{dataset}.parquet"
FILTER_DECISIONS = "results/private/filtering/{dataset}.csv"

# Models. The last two directories are not outputs of a rule, so that they survive a failed job.
MODEL = "results/models/{section}/{name}.safetensors"
ONNX_MODEL = "results/models/{section}/{name}.onnx"
TRAINING_SUMMARY = "results/work/{section}/{name}.json"
CHECKPOINTS_DIRECTORY = RESULTS / "checkpoints"
CHECKPOINTS = f"{CHECKPOINTS_DIRECTORY}/{{section}}/{{name}}"
TRAINING_VIEW = "results/private/training/{section}/{name}"
DECODED_DIRECTORY = PRIVATE / "decoded"

# Benchmarks.
BENCHMARK_FACESET = "results/benchmarks/{benchmark}/faces"
BENCHMARK_PAIRS = "results/benchmarks/{benchmark}/pairs.csv"
BENCHMARK_REJECTIONS = "results/private/rejected/benchmarks/{benchmark}.csv"
BENCHMARK_SUMMARY = "results/work/benchmarks/{benchmark}.json"
VERIFICATION_SCORES = "results/scores/benchmarks/{benchmark}/{name}.csv"
VERIFICATION_SUMMARY = "results/work/verification/{name}/{benchmark}.json"
OVERLAP_SUMMARY = "results/work/overlap/{benchmark}/{dataset}/{judge}.json"

# Evaluation.
METRIC_SUMMARY = "results/work/{metric}/{dataset}/{judge}.json"
SEPARABILITY_SUMMARY = "results/work/separability/{dataset}/{judge}.json"
PAIR_SCORES = "results/scores/datasets/{dataset}/{judge}.parquet"
RAW_QUALITY_SCORES = "results/work/quality/{dataset}/{algorithm}.npy"
QUALITY_SCORES = "results/scores/quality"
GROUPS_SUMMARY = "results/work/groups/{dataset}.json"
REALISM_SUMMARY = "results/work/realism.json"
SYMFACE_SUMMARY = "results/work/symface.json"

# Results of external programs.
EXPORTED_PAIRS = "results/private/pairs/{dataset}.csv"
SUPPLIED_RESULTS = "results/private/supplied/{section}/{name}"
SUPPLIED_NAMES = "results/private/names/{section}/{name}.csv"
SUPPLIED_SUMMARY = "results/work/names/{section}/{name}.json"

# The audit and the gate. `gallery` is the names of the source datasets, joined by "+".
SURVEY = "results/private/surveys/{dataset}"
CALIBRATION = {
    "calibration": "results/work/calibration/{gallery}/{judge}.npz",
    "null_model": "results/work/calibration/{gallery}/{judge}.null.json",
    "probes": "results/work/calibration/{gallery}/{judge}.probes.npz",
    "extra": "results/work/calibration/{gallery}/{judge}.extra.npy",
    "summary": "results/work/calibration/{gallery}/{judge}.model.json",
}
INSPECTION = "results/work/inspection/{dataset}.parquet"
NEAREST_NEIGHBORS = "results/work/search/{dataset}/{judge}.parquet"
AUDIT_MATCHES = "results/work/audit/{dataset}/{judge}.parquet"
AUDIT_SUMMARY = "results/work/audit/{dataset}/{judge}.json"
PASSED_MASK = "results/work/gate/{dataset}.npy"
GATE_SUMMARY = "results/work/gate/{dataset}.json"
WITHHELD_IMAGES = "results/private/matches/{dataset}.csv"
VERDICT_HISTORY_DIRECTORY = PRIVATE / "verdicts"
RESEMBLANCE_SUMMARY = "results/work/resemblance/{dataset}/{judge}.json"
WITHDRAWAL_FLAG = "results/work/withdrawn"
RELEASES_DIRECTORY = RESULTS / "release"
RELEASE = f"{RELEASES_DIRECTORY}/{{dataset}}"

# The report.
REPORT = "results/report.html"
FIGURES = "results/figures"
TABLES = "results/tables"
PRIVATE_REPORT = "results/private/report.html"
PRIVATE_FIGURES = "results/private/figures"
TABLE_NAMES = (
    "ablation", "averages", "benchmark_groups", "comparison", "datasets", "edc", "edits", "filtering", "group_spread",
    "groups", "kl", "leakage", "link", "mates", "names", "parents", "quality", "realism", "rejected", "selection",
    "separability", "sharing", "side_by_side", "tar", "targets", "training", "unseen", "verification",
)  # fmt: skip
# The outputs that users may share. The pages show faces.
PUBLIC_PAGES = (Path(REPORT), Path(FIGURES))
PUBLIC_OUTPUTS = (*PUBLIC_PAGES, Path(TABLES), RELEASES_DIRECTORY)
EARLIER_TABLES_DIRECTORY = RESULTS / "earlier"
RUN_COMPARISON = RESULTS / "compared.csv"

# Bookkeeping.
OWNERSHIP_DIRECTORY = RESULTS / "ownership"
LINKS_DIRECTORY = WORK / "links"
FINGERPRINTS_DIRECTORY = WORK / "stamps"
STUDY_FINGERPRINT = f"{FINGERPRINTS_DIRECTORY}/study"
LOGS_DIRECTORY = RESULTS / "logs"
RUN_LOGS_DIRECTORY = LOGS_DIRECTORY / "snakemake"

# Regular expressions for the files in those directories that are not outputs of a rule.
DIGEST = "[0-9a-f]{12}"
CHECKPOINT_FILES = rf"\.?{DIGEST}-\w+-\d+(\.model)?\.safetensors(\.part)?|\.ranks/(task|outcome)"
TRAINING_PLOT_FILES = r"curves\.(csv|png)|samples-\d{3}-percent\.jpg"
TRAINING_VIEW_FILES = f"{TRAINING_PLOT_FILES}|{EVENT_FILES}"
CHUNK_FILES = rf"{DIGEST}/\.?\d+(of|-)\d+(-kept)?/.*"
DECODED_CACHE_FILES = rf"[^/]+/({DIGEST}-\d+\.decoded[^/]*|\.\d+\.lock)"
RUN_LOG_FILES = r"\d{4}-\d\d-\d\d_\d{6}\.log"

# The wildcard `shard`. Below it, a shard's files have the same layout as below `RESULTS`. It is empty without shards.
SHARD_PATTERN = r"private/shards/\d+of\d+/"


def rebase_path(path: str | Path, results: Path) -> Path:
    """Return the location of `path`, one of this module's, in the result directory `results`."""
    return results / Path(path).relative_to(RESULTS)


def get_log_file(name: str) -> str:
    """Return the path of a job's log. `name` may contain slashes and wildcards."""
    return f"{LOGS_DIRECTORY}/{name}.log"


def list_table_files(study: "Study") -> list[str]:
    """Return the CSV files that the rule `tables` writes for `study`."""
    metric_tables = [f"metric-{name}" for name in study.evaluation.metrics]
    return [f"{TABLES}/{name}.csv" for name in [*TABLE_NAMES, *metric_tables]]


def get_fingerprint_file(kind: str, name: str) -> str:
    """Return the path of a fingerprint file; see `study.fingerprints`.

    Args:
        kind: "datasets", "inventories" or "benchmarks" for a source, "verdicts" or "supplied" for a result.
        name: The name of that source or result. A dataset shares its file with its unfiltered version.
    """
    return f"{FINGERPRINTS_DIRECTORY}/{kind}/{name.removesuffix(UNFILTERED)}"


def add_shard_wildcard(template: str) -> str:
    """Return `template` with the wildcard `shard`, so that it matches the unsharded file and that of each shard."""
    return template.replace(f"{RESULTS}/", f"{RESULTS}/{{shard}}", 1)


def list_shard_files(template: str, shard_count: int, **wildcards: str) -> list[str]:
    """Return the file `template` of each of `shard_count` shards, in order."""
    shards = (f"private/shards/{index + 1}of{shard_count}/" for index in range(shard_count))
    return [add_shard_wildcard(template).format(shard=shard, **wildcards) for shard in shards]


def parse_shard(wildcards: Mapping[str, str]) -> Shard:
    """Return the shard that a job's `wildcards` name, or the whole if they name none."""
    position, shard_count = re.findall(r"\d+", wildcards.get("shard") or "") or (1, 1)
    return Shard(int(position) - 1, int(shard_count))


def get_chunk_directory(wildcards: Mapping[str, str]) -> Path:
    """Return the directory in which the job with `wildcards` keeps the finished chunks of a dataset."""
    return RESULTS / (wildcards.get("shard") or "private") / "chunks" / wildcards["dataset"]


def list_stored_models() -> list[tuple[str, str]]:
    """Return the section and name of each model that has weights or checkpoints on disk."""
    weights = (file.with_suffix("") for file in Path().glob(MODEL.format(section="*", name="*")))
    return sorted({(path.parent.name, path.name) for path in [*CHECKPOINTS_DIRECTORY.glob("*/*"), *weights]})
