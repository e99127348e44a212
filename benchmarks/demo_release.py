"""Creates the demo's release under three seeds, and audits each with a judge that the demo does not use."""

import argparse
import subprocess
import sys
from pathlib import Path

import pandas as pd
import yaml

SNAKEFILE = Path(__file__).resolve().parents[1] / "workflow/Snakefile"
MAX_FLAGGED_FRACTION = 0.03


def run_snakemake(directory: Path, *arguments: str) -> None:
    """Run the workflow on all cores, with `directory` as its working directory."""
    directory.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "snakemake", "--cores", "all", "--snakefile", str(SNAKEFILE)]
    subprocess.run([*command, "--directory", str(directory), *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="the directory for the results")
    parser.add_argument("--judge", default="edgeface-xs", help="a name from the catalog, or an absolute path")
    args = parser.parse_args()
    work_directory, datasets = args.work_directory.resolve(), {"orl": {"path": "orl:train"}}
    for seed in range(3):
        run_snakemake(work_directory / str(seed), "results/release/fresh", "--config", f"seed={seed}")
        release_directory = work_directory / f"{seed}/results/release/fresh"
        if any((release_directory / "images").iterdir()):
            datasets[f"seed{seed}"] = {"path": str(release_directory), "derived_from": "orl"}
    config = {"datasets": datasets, "recognizers": {"judge": {"weights": args.judge}}, "privacy": {"judges": "judge"}}
    (config_path := work_directory / "audit.yaml").write_text(yaml.safe_dump(config))
    run_snakemake(work_directory / "audit", "results/tables", "--configfile", str(config_path))

    leakage, sizes = (
        pd.read_csv(work_directory / f"audit/results/tables/{name}.csv", index_col=0)
        for name in ("leakage", "datasets")
    )
    table = leakage.join(sizes["images"])
    print(table[["identities", "images", "flagged_images", "flagged_identities", "excess"]])
    flagged_fraction = (table["flagged_images"] * table["images"]).sum() / table["images"].sum()
    print(f"{flagged_fraction:.1%} of all released images are flagged")
    sys.exit(bool(flagged_fraction > MAX_FLAGGED_FRACTION))


if __name__ == "__main__":
    main()
