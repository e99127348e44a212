"""The `synthfaces` command. Subcommands are imported on demand, so that `--help` loads no other library."""

import argparse
import shutil
import sys
from pathlib import Path

from synthfaces import __version__
from synthfaces.cli.paths import CONFIG_FILE, RESULTS_DIRECTORY, SLURM_PROFILE, find_presets, get_workflow_root
from synthfaces.core.errors import StudyError

SNAKEMAKE_EPILOG = (
    "Any other argument is passed to Snakemake, such as --configfile FILE, --directory DIR, --cores N or a target."
)
AUDIT_EPILOG = "Exit status: 0 for no sign of real people, 3 if some were found, 4 if the set could not be checked."


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer; got {text!r}")
    return int(text)


def _parse_image_count(text: str) -> tuple[str, int]:
    name, _, count = text.rpartition("=")
    return name, _parse_positive_integer(count)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="synthfaces", description="Generate and audit synthetic face datasets.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        # An abbreviation of one of these options could be an option of Snakemake.
        allow_abbrev = epilog != SNAKEMAKE_EPILOG
        return subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=allow_abbrev)

    audit = add_command("audit", "search a synthetic dataset for the identities of a real one", AUDIT_EPILOG)
    audit.add_argument("real", metavar="REAL", help="the generator's real training images, grouped by identity")
    audit.add_argument("synthetic", metavar="SYNTHETIC", help="the set to audit: a directory, archive, list or pack")
    audit.add_argument(
        "--judge", default="dlib", metavar="WEIGHTS",
        help="the face recognizer to search with: a name such as edgeface-s, or a file (default: dlib)",
    )  # fmt: skip
    audit.add_argument("--out", type=Path, default=RESULTS_DIRECTORY, metavar="DIR", help="default: %(default)s/")
    audit.add_argument("--cores", type=_parse_positive_integer, metavar="N", help="default: all")

    init = add_command("init", f"write a starter {CONFIG_FILE} and a SLURM profile to the current directory")
    init.add_argument("preset", nargs="?", default="demo", choices=find_presets())
    plan = add_command("plan", "list the jobs that would run and why, and size an allocation", SNAKEMAKE_EPILOG)
    plan.add_argument(
        "--images", type=_parse_image_count, action="append", default=[], metavar="[NAME=]N",
        help="assume N images in the dataset or benchmark NAME, or in every dataset whose path is missing; repeatable "
        "(default for a missing path: the size of CASIA-WebFace, or of LFW's pairs for a benchmark)",
    )  # fmt: skip
    run = add_command("run", f"run the study in {CONFIG_FILE}, or the demo if there is none", SNAKEMAKE_EPILOG)
    for subparser in audit, run:
        subparser.add_argument("--show-snakemake", action="store_true", help="print Snakemake's own output")

    compare = add_command("compare", "compare the current tables with those of an earlier run")
    compare.add_argument(
        "earlier", nargs="?", type=Path, metavar="EARLIER",
        help="a study, results or tables directory (default: the tables that the last run replaced)",
    )  # fmt: skip
    compare.add_argument("--directory", type=Path, default=Path(), metavar="DIR", help="the current study directory")

    forget = add_command("forget", "delete everything that the study derived from one identity")
    forget.add_argument("dataset", help="the dataset's name in the config")
    forget.add_argument("identity", help="the identity's label, such as its directory name")
    forget.add_argument("--configfile", type=Path, help=f"default: {CONFIG_FILE} in the study directory")
    forget.add_argument("--directory", type=Path, default=Path(), help="the study directory")
    forget.add_argument("--dry-run", "-n", action="store_true", help="only list what would be deleted")
    forget.add_argument("--absent", action="store_true", help="the identity was already removed from the dataset")
    return parser


def _init_study(preset: str) -> int:
    if CONFIG_FILE.exists():
        raise StudyError(f"{CONFIG_FILE.absolute()} exists already, and was not overwritten")
    shutil.copyfile(find_presets()[preset], CONFIG_FILE)
    if not SLURM_PROFILE.exists():
        SLURM_PROFILE.parent.mkdir(exist_ok=True)
        shutil.copyfile(get_workflow_root() / SLURM_PROFILE, SLURM_PROFILE)
    print(f"Wrote {CONFIG_FILE}. Edit it, then: synthfaces run (on a cluster: synthfaces run --profile slurm)")
    return 0


def _dispatch_command(args: argparse.Namespace, snakemake_args: list[str]) -> int:
    match args.command:
        case "audit":
            from synthfaces.cli.audit import run_audit

            return run_audit(args.real, args.synthetic, args.judge, args.out, args.cores, args.show_snakemake)
        case "plan":
            from synthfaces.cli.plan import plan_study

            return plan_study(snakemake_args, dict(args.images))
        case "run":
            from synthfaces.cli.run import run_study

            return run_study(snakemake_args, args.show_snakemake)
        case "compare":
            from synthfaces.cli.compare import compare_runs

            return compare_runs(args.earlier, args.directory)
        case "forget":
            from synthfaces.cli.forget import forget_identity

            return forget_identity(
                args.dataset, args.identity, args.directory, args.configfile, args.dry_run, args.absent
            )
    return _init_study(args.preset)


def main(arguments: list[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    parser = _build_parser()
    args, snakemake_args = parser.parse_known_args(arguments)
    if snakemake_args and args.command not in ("plan", "run"):
        parser.error(f"unrecognized arguments: {' '.join(snakemake_args)}")
    try:
        return _dispatch_command(args, snakemake_args)
    except (StudyError, OSError) as error:
        from synthfaces.cli.display import print_lines

        print_lines(str(error).splitlines(), sys.stderr)
        return 1
