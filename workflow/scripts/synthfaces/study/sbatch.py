"""Validates the options in `cluster.sbatch_options`, and quotes them for the shell that runs sbatch."""

import re

OPTION_PATTERN = re.compile(r"--(?P<name>[a-z][a-z0-9_-]*)(?:=(?P<value>.+))?")
# The options that the workflow or Snakemake's SLURM plugin sets, and what to use instead of each.
MANAGED_OPTIONS = {
    **{name: f"cluster.{name}" for name in ("account", "partition", "qos", "constraint")},
    **dict.fromkeys(["gres", "gpus"], "cluster.gpu_request or cluster.gpu_model"),
    **dict.fromkeys(["nodes", "ntasks", "ntasks-per-gpu"], "cluster.gpus_per_node"),
    **dict.fromkeys(["mem", "mem-per-cpu", "mem-per-gpu"], "cluster.max_memory_mb or --set-resources RULE:mem_mb=N"),
    **dict.fromkeys(["cpus-per-task", "cpus-per-gpu"], "--set-threads RULE=N"),
    **dict.fromkeys(["output", "error"], "--slurm-logdir"),
    **dict.fromkeys(["chdir", "workdir"], "--directory"),
    "time": "cluster.max_minutes or --set-resources RULE:runtime=MINUTES",
    "clusters": "--default-resources clusters=NAME",
    "job-name": "--slurm-jobname-prefix",
}
# With any other value of these, the plugin could not start or track the job.
RESERVED_OPTIONS = (
    "array", "comment", "export", "help", "parsable", "quiet", "test-only", "usage", "version", "wait", "wrap",
)  # fmt: skip


def validate_sbatch_option(option: str) -> str:
    """Return `option`. Raises ValueError unless it is one long option that the workflow leaves to the user."""
    if not (match := OPTION_PATTERN.fullmatch(option)) or not option.isprintable():
        raise ValueError(f"expected one long option of sbatch, as --name or --name=value; got {option!r}")
    # sbatch accepts any unambiguous prefix of a name.
    names = [name for name in (*MANAGED_OPTIONS, *RESERVED_OPTIONS) if name.startswith(match["name"])]
    if name := min(names, key=len, default=None):
        remedy = f"use {MANAGED_OPTIONS[name]} instead" if name in MANAGED_OPTIONS else "remove it"
        raise ValueError(f"sbatch's --{name} is reserved for Snakemake's SLURM plugin; {remedy}")
    return option


def format_sbatch_options(options: list[str]) -> str:
    """Return validated `options` as the resource `slurm_extra`, which the plugin passes to a shell unchanged."""
    words = []
    for name, separator, value in (option.partition("=") for option in options):
        # The plugin searches the whole string for options, and would find its -J in `--mail-user=Ann-Jones`.
        # So each part between hyphens has its own quotes.
        parts = ("'" + part.replace("'", "'\\''") + "'" for part in value.split("-"))
        words.append(name + (separator and separator + "-".join(parts)))
    return " ".join(words)
