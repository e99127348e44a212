"""Renders the results of the GPU check as Markdown."""

from collections.abc import Iterator, Mapping
from typing import Any

CheckResult = dict[str, Any]
# The column heading of each execution mode of a stage. "default" is the library's rate for any stage.
MODE_HEADINGS = {"eager": "eager", "graph": "as a CUDA graph", "default": "also compiled"}


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _render_table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        yield from (f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
        yield ""


def _build_stage_rows(name: str, result: CheckResult) -> Iterator[list[str]]:
    cells = [f"`{name}`", result["input"], _format_rate(result["default"]), f"{result['agreement']:.4f}"]
    if not result["baselines"]:
        yield [*cells, "not installed", ""]
    for baseline, rate in result["baselines"].items():
        yield [*cells, baseline, f"{result['default'] / rate:.3g}"]


def render_markdown(machine: str, results: Mapping[str, CheckResult]) -> str:
    """Return the tables of stage rates, execution modes and outcomes, after the description `machine`."""
    stage_rows, mode_rows, outcome_rows = list[list[str]](), [], []
    for name, result in results.items():
        if "default" in result:
            stage_rows += _build_stage_rows(name, result)
        if "eager" in result:
            mode_rows.append(
                [f"`{name}`", *(_format_rate(result[mode]) if mode in result else "" for mode in MODE_HEADINGS)]
            )
        outcome_rows.append([f"`{name}`", result["outcome"], f"{result['seconds']:.0f}", f"{result['gigabytes']:.1f}"])
    stage_header = ["stage", "input", "ours per second", "agreement with the CPU", "baseline", "ratio"]
    lines = [
        f"{machine}. The checks took {sum(result['seconds'] for result in results.values()):.0f} s.",
        "",
        *_render_table(stage_header, stage_rows),
        *_render_table(["images per second", *MODE_HEADINGS.values()], mode_rows),
        *_render_table(["check", "outcome", "seconds", "GB of the GPU"], outcome_rows),
    ]
    for name, result in results.items():
        if result.get("profile"):
            lines += [f"Profile of `{name}`:", "", *(f"    {line}" for line in result["profile"]), ""]
    return "\n".join(lines)
