"""`study/paths.py` is the only module that defines paths under `results/`."""

import re
import tokenize

import pytest

from support import ROOT, run_snakemake
from synthfaces.core.shards import SINGLE_SHARD, Shard
from synthfaces.study import paths

WORKFLOW = ROOT / "workflow"
# `legacy_results.py` is a frozen record of an older layout.
EXEMPT_FILES = {"paths.py", "legacy_results.py"}
SUBDIRECTORIES = (
    "benchmarks|checkpoints|datasets|directions|downloads|earlier|embeddings|figures|logs|measures|models|ownership"
    "|private|release|scores|tables|work"
)
# The directory itself, a path that starts with it or with one of its subdirectories, or a join with a literal.
PATH_LITERAL = re.compile(
    rf"""\bresults/[\w{{*]|["']results/|Path\(["']results["']\)|/ ["']results["']|["']({SUBDIRECTORIES})/"""
    r"""|\b(RESULTS|PRIVATE|WORK|results)( / f?["']|\.r?glob\(|\}/)"""
)


def find_path_literals(file):
    """Return the lines of `file` with a literal result path, outside of comments, docstrings and log names."""
    lines = file.read_text().splitlines()
    with file.open("rb") as stream:
        for token in tokenize.tokenize(stream.readline):
            if token.type == tokenize.COMMENT or token.string.startswith('"""'):
                lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
                lines[token.start[0] : token.end[0]] = [""] * (token.end[0] - token.start[0])
    return [line.strip() for line in lines if PATH_LITERAL.search(re.sub(r'get_log_file\(".*?"\)', "", line))]


def test_result_paths_are_defined_only_in_paths_module():
    patterns = "Snakefile", "rules/*.smk", "scripts/*.py", "scripts/synthfaces/study/*.py"
    assert all(list(WORKFLOW.glob(pattern)) for pattern in patterns)
    files = [file for pattern in patterns for file in WORKFLOW.glob(pattern) if file.name not in EXEMPT_FILES]
    assert [(file.name, line) for file in files for line in find_path_literals(file)] == []


@pytest.mark.parametrize(
    "code",
    ['"results/a.csv"', 'f"results/{shard}logs"', 'Path("results")', 'RESULTS / "a"', 'f"{paths.WORK}/a"', '"work/a"'],
)
def test_path_literal_is_detected_in_code_only(tmp_path, code):
    (file := tmp_path / "module.py").write_text(f'"""First line.\n\n{code}\n"""\n# {code}\npath = {code}\n')
    assert find_path_literals(file) == [f"path = {code}"]


def test_shard_paths_parse_back_to_their_shards():
    files = paths.list_shard_files(paths.MEASURES, 12, dataset="real")
    assert files[-1] == "results/private/shards/12of12/measures/real.parquet"
    shards = [paths.parse_shard({"shard": re.search(paths.SHARD_PATTERN, file)[0]}) for file in files]
    assert shards == [Shard(index, 12) for index in range(12)]
    assert paths.parse_shard({"shard": ""}) == paths.parse_shard({}) == SINGLE_SHARD


def test_every_documented_table_is_a_target(tmp_path):
    section = (ROOT / "docs/outputs.md").read_text().split("\n## Tables\n")[1].split("\n## ")[0]
    names = {*paths.TABLE_NAMES, "metric-crowding"}
    assert set(re.findall(r"`([\w-]+)\.csv`", section)) <= names
    # The section links to the pages that describe the other tables.
    linked_pages = [(ROOT / "docs" / page).read_text() for page in re.findall(r"\]\(([\w-]+\.md)", section)]
    assert names - set(re.findall(r"([\w-]+)\.csv`", "".join([section, *linked_pages]))) == set()
    (tmp_path / "plugin.py").write_text(
        "from synthfaces.methods import Metric, register\n\n@register('empty')\nclass Empty(Metric): ...\n"
    )
    config = {
        "plugins": ["plugin.py"],
        "datasets": {"real": {"path": "orl:train"}},
        "recognizers": {"dlib": {"weights": "dlib"}},
        "evaluation": {"judges": ["dlib"], "metrics": {"crowding": {"method": "empty"}}},
    }
    output = run_snakemake(tmp_path, *(f"results/tables/{name}.csv" for name in names), "--dry-run", config=config)
    assert output.count("rule tables:") == 1
    assert "rule report:" not in output
