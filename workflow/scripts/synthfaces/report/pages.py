"""Rendering of the public report and the private page, each a self-contained HTML file with a glossary."""

import base64
import io
import platform
import re
from datetime import date
from functools import partial
from html import unescape
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from synthfaces import __version__
from synthfaces.core.errors import format_count
from synthfaces.core.tables import write_csv
from synthfaces.report import formatting, release_summary
from synthfaces.report.comparisons import ComparisonWriter, TrainingSetComparison
from synthfaces.report.face_samples import NearestPairSelector
from synthfaces.report.results import StudyResults
from synthfaces.report.tables import build_tables
from synthfaces.study.provenance import redact_paths

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
REPORTED_PACKAGES = ("torch", "torchvision", "numpy", "pandas", "pyarrow", "pillow", "facenet-pytorch")
# Kolf et al., 2023, Tables 1 and 3.
PUBLISHED_RESULTS = {
    "training_set": ["CASIA-WebFace", "SFace, 60 images each", "IDnet, 50 images each"],
    "eer": [0.062, 0.216, 0.085],
    "lfw": [0.9955, 0.9187, 0.9258],
    "average": [0.9463, 0.7771, 0.7913],
}
# Placeholders in the templates, for the terms first used since the previous placeholder and for all used terms.
NEW_TERMS_MARKER, ALL_TERMS_MARKER = "<!--new terms-->", "<!--all terms-->"
NON_PROSE_PATTERN = re.compile(r"<(head|nav|pre|code)\b.*?</\1>|<[^>]*>", re.DOTALL)


class GlossaryTerm(NamedTuple):
    """An entry of `terms.yaml`, with a pattern that matches all its spellings and their plurals."""

    name: str
    definition: str
    pattern: re.Pattern[str]


def _load_glossary() -> list[GlossaryTerm]:
    """Read `terms.yaml`. A term with an upper-case letter, such as an abbreviation, is matched case-sensitively."""
    glossary = []
    for key, definition in yaml.safe_load((TEMPLATE_DIRECTORY / "terms.yaml").read_bytes()).items():
        name, *_ = spellings = key.split(", ")
        pattern = rf"(?<![\w-])(?:{'|'.join(map(re.escape, spellings))})(?:e?s)?(?![\w-])"
        glossary.append(GlossaryTerm(name, definition, re.compile(pattern, re.IGNORECASE if name.islower() else 0)))
    return glossary


def _find_terms(text: str, candidates: list[GlossaryTerm]) -> list[GlossaryTerm]:
    """Return the `candidates` in `text` in order of first occurrence, followed by those in their definitions."""
    terms, passages = list[GlossaryTerm](), [text]
    for passage in passages:
        offsets = {
            term: match.start() for term in candidates if term not in terms and (match := term.pattern.search(passage))
        }
        terms += sorted(offsets, key=offsets.__getitem__)
        passages += [term.definition for term in offsets]
    return terms


def _render_terms(terms: list[GlossaryTerm], css_class: str) -> str:
    entries = (Markup("<div><dt>{0.name}</dt> <dd>{0.definition}</dd></div>").format(term) for term in terms)
    return f'<dl class="{css_class}">{" ".join(entries)}</dl>' if terms else ""


def _insert_definitions(html: str) -> str:
    """Replace the two kinds of marker in `html`, so that each term is defined after the part that first uses it."""
    *parts, tail = html.split(NEW_TERMS_MARKER)
    glossary, defined, output = _load_glossary(), list[GlossaryTerm](), []
    for part in parts:
        candidates = [term for term in glossary if term not in defined]
        new_terms = _find_terms(unescape(NON_PROSE_PATTERN.sub(" ", part)), candidates)
        defined += new_terms
        output += [part, _render_terms(new_terms, "terms")]
    all_terms = _render_terms(sorted(defined, key=lambda term: term.name.lower()), "glossary")
    return "".join([*output, tail]).replace(ALL_TERMS_MARKER, all_terms)


def _encode_data_uri(data: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _encode_csv_uri(table: pd.DataFrame) -> str:
    write_csv(buffer := io.StringIO(), table)
    # Excel decodes a CSV file as UTF-8 only if it starts with a byte order mark.
    return _encode_data_uri(buffer.getvalue().encode("utf-8-sig"), "text/csv")


def _render_page(
    template: str, results: StudyResults, figure_directory: Path, output_path: Path, **context: Any
) -> None:
    def get_figure_uri(name: str) -> str | None:
        path = figure_directory / f"{name}.png"
        return _encode_data_uri(path.read_bytes()) if path.exists() else None

    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formatting.format_number,
        "percent": formatting.format_percent,
        "expected_count": formatting.format_expected_count,
        "one_in": formatting.format_one_in,
        "quote": formatting.quote_name,
        "join_names": formatting.join_names,
        "pluralize": format_count,
        "data_uri": _encode_data_uri,
    }
    environment.tests["numeric"] = formatting.is_number
    environment.globals |= context | {
        "get_figure_uri": get_figure_uri,
        "study": results.study,
        "results": results,
        "study_title": release_summary.get_study_title(results.study),
        "today": date.today(),
    }
    output_path.write_text(_insert_definitions(environment.get_template(template).render()), "utf-8")


def write_report(results: StudyResults, figure_directory: Path, output_path: Path) -> None:
    """Write the public report, which shows no real face and contains no path or person's name.

    Args:
        results: The study's results.
        figure_directory: The output of `draw_figures` with `private=False`. Missing figures are omitted.
        output_path: The HTML file to write.
    """
    tables = build_tables(results) | {"published": pd.DataFrame(PUBLISHED_RESULTS)}
    settings = {key: value for key, value in redact_paths(results.study).items() if key != "cluster"}
    versions = {"synthfaces": __version__, "Python": platform.python_version()}
    _render_page(
        "report.html",
        results,
        figure_directory,
        output_path,
        entries=release_summary.build_release_entries(results),
        training_sentences=list(TrainingSetComparison(results).describe_results()),
        test_set_sentences=list(release_summary.describe_test_sets(results)),
        summary_warnings=list(release_summary.get_summary_warnings(results)),
        accuracy_warnings=list(release_summary.get_accuracy_warnings(results)),
        quality_warnings=list(release_summary.get_quality_warnings(results)),
        comparisons=ComparisonWriter(results),
        tables={
            name: table.astype(object).where(table.notna(), None).to_dict("records") for name, table in tables.items()
        },
        get_csv_uri=lambda name: _encode_csv_uri(tables[name]),
        settings=yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True),
        versions=versions | {name: version(name) for name in REPORTED_PACKAGES},
    )


def write_private_page(results: StudyResults, figure_directory: Path, output_path: Path) -> None:
    """Write the private page, which shows and names real people.

    Args:
        results: The study's results.
        figure_directory: The output of `draw_figures` with `private=True`. Missing figures are omitted.
        output_path: The HTML file to write.
    """
    create_pair_selector = partial(NearestPairSelector, results)
    _render_page("private.html", results, figure_directory, output_path, create_pair_selector=create_pair_selector)
