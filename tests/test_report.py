"""Both pages in a browser, for a study with two seeds, two judges, groups, long names and every kind of verdict."""

import re
from datetime import date, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pytest
from selenium.webdriver.support.wait import WebDriverWait

from browser import (
    DESKTOP_WIDTH,
    PAPER_WIDTH,
    PHONE_WIDTH,
    find_undefined_abbreviations,
    get_texts,
    open_in_browser,
    set_viewport,
)
from simulated_study import BENCHMARKS, GROUPS, LONG_DATASET, LONG_JUDGE, REAL_IDENTITY_NAME, TITLE, SimulatedStudy
from synthfaces.report import statistical_plots
from synthfaces.report.pages import write_private_page, write_report
from synthfaces.report.tables import build_tables


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    return SimulatedStudy(tmp_path_factory.mktemp("findings")).results


@pytest.fixture(scope="module")
def tables(findings):
    return build_tables(findings)


@pytest.fixture(scope="module")
def output_directory(findings, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("pages")
    statistical_plots.plot_edc_curves(findings, LONG_JUDGE).savefig(output_directory / f"edc-{LONG_JUDGE}.png")
    write_report(findings, output_directory, output_directory / "report.html")
    write_private_page(findings, output_directory, output_directory / "private.html")
    return output_directory


@pytest.fixture(scope="module")
def browser(output_directory):
    with open_in_browser(output_directory / "report.html") as browser:
        yield browser


@pytest.fixture
def open_page(browser, output_directory):
    def open_page(page="report", width=DESKTOP_WIDTH):
        set_viewport(browser, width)
        browser.get((output_directory / f"{page}.html").as_uri())
        return browser

    return open_page


def get_table_cells(browser, table):
    return [
        [" ".join(cell.split()) for cell in row.split("\t")] for row in get_texts(browser, f"#table-{table} tbody tr")
    ]


def test_summary_shows_title_date_and_verdict_per_dataset(open_page, findings):
    page = open_page()
    assert get_texts(page, "h1") == [TITLE]
    report_date = date.fromisoformat(page.find_element("tag name", "time").get_attribute("datetime"))
    assert date.today() - report_date <= timedelta(days=1)
    assert (
        f"the part of 'fresh', '{LONG_DATASET}' and 'copied' that passed the gate, and no other"
        in get_texts(page, "h2")[0]
    )
    rows = {row[0].split()[0]: row[1:] for row in get_table_cells(page, "sharing")}
    assert {name: row[0] for name, row in rows.items()} == {
        **dict.fromkeys(["fresh", LONG_DATASET], "Yes only what passed"),
        "copied": "Partly only what passed",
        "allowed": "Not cleared let through unchecked",
        "leaky": "No leaks",
        "mystery": "No not checked",
        "empty": "No it is empty",
    }
    _, size, files, risk = rows["fresh"]
    gate = findings.find_summary("gates", dataset="fresh")
    assert size.startswith(f"{gate['passed_identities']} identities, {gate['passed_images']} images")
    assert files == "release/kept/ Licence: <u>CC BY</u>"
    assert "Under the other seeds: cleared (1)" in risk
    assert f"An estimated {findings.find_summary('gates', dataset='copied')['remaining']:.1%}" in rows["copied"][3]
    assert "2 files could not be searched" in rows["copied"][3]
    assert rows["copied"][2].startswith("None to share yet")
    assert rows["leaky"][2] == "Private in datasets/leaky/"
    assert "They may be real people" in rows["allowed"][3]


def test_summary_separates_copies_likely_matches_and_chance_matches(open_page):
    page = open_page()
    assert (
        "3 copies, 0 likely matches, and 0 possible matches, where chance gives about 5"
        in get_texts(page, "#set-copied")[0]
    )
    assert "0 copies, 50 likely matches" in get_texts(page, "#set-leaky")[0]
    assert "copies" not in get_texts(page, "#set-mystery")[0]
    assert ["Real people found" in get_texts(page, f"#set-{name}")[0] for name in ("copied", "fresh")] == [True, False]
    outcomes = {row[0]: row[-1] for row in get_table_cells(page, "matches")}
    assert outcomes["leaky"] == outcomes["copied"] == "real people found"
    assert outcomes["fresh.seed1"] == "no sign of real people"


def test_summary_names_best_and_best_shareable_training_set(open_page, tables):
    (finding,) = get_texts(open_page(), "#finding + p")
    accuracy = tables["comparison"].groupby("recognizer")["accuracy"].mean()
    assert finding.startswith(f"Of the synthetic sets, 'leaky' trains best, with {accuracy['on_leaky']:.1%} accuracy")
    assert f"{100 * (accuracy['on_leaky'] - accuracy['on_kept']):.1f} points above 'kept'" in finding
    assert re.search(r"the real images in 'real' \([^)]*cannot tell them apart\)", finding)
    assert "'leaky' may not be shared as it is. The best set that may is 'kept'" in finding
    assert "as the mean of 2 seeds" in finding and "also differ in epochs" in finding


def test_comparisons_report_winner_or_inconclusive_result(open_page):
    page = open_page()
    sentences = "\n".join(get_texts(page, ".outcome li"))
    assert "Lowest KID: leaky (1.000), clearly ahead of copied" in sentences
    assert "Lowest EER under judge: the data cannot tell" in sentences
    assert f"Most often rejected in real: {GROUPS[0]} (70.0%), clearly ahead of {GROUPS[1]}" in sentences
    assert f"Lowest pAUC on fresh under {LONG_JUDGE}: own (3.00), clearly ahead of foreign" in sentences
    first = {row[0]: row[-1] for row in get_table_cells(page, "comparison") if row[2] == BENCHMARKS[0]}
    assert [first[name] for name in ("on_real", "on_leaky", "on_kept")] == ["the baseline", "cannot tell", "loses"]
    assert {row[-1] for row in get_table_cells(page, "group_spread")} == {f"{GROUPS[0]} does better"}
    assert {row[1]: row[-1] for row in get_table_cells(page, "edc") if row[0] == "real"} == {
        "own (on its own training images)": "wins",
        "foreign": "cannot tell",
    }


def test_precision_and_recall_are_omitted_when_reference_scores_low(open_page, findings):
    page = open_page()
    assert {"KID", "Precision", "Recall"} & set(get_texts(page, "#table-side_by_side th")) == {"KID"}
    assert "too few identities" in get_texts(page, "#left-out")[0]
    assert not [
        axes
        for axes in statistical_plots.plot_dataset_metrics(findings).axes
        if re.search("prec|recall", axes.get_title())
    ]


@pytest.mark.parametrize(
    "plot", [statistical_plots.plot_quality_distributions, partial(statistical_plots.plot_edc_curves, judge=LONG_JUDGE)]
)
def test_quality_panels_share_axes_and_name_training_sets(findings, plot):
    own, foreign = plot(findings).axes
    assert (own.get_xlim(), own.get_ylim()) == (foreign.get_xlim(), foreign.get_ylim())
    assert max(line.get_ydata()[-1] for line in own.lines + foreign.lines) < own.get_ylim()[1]
    assert own.get_title().endswith("its own training images: real")
    assert "training" not in foreign.get_title()


def test_score_histograms_are_densities_with_the_stored_means(findings):
    figure = statistical_plots.plot_score_distributions(findings, "judge")
    histograms = findings.find_summary("separability", dataset="real", judge="judge")["histograms"]
    for polygon, key in zip(figure.axes[0].collections, ["impostor", "genuine"], strict=True):
        scores, density = polygon.get_paths()[0].vertices.T
        # Both integrals are exact along the outline of a step function.
        area = np.trapezoid(density, scores)
        mean = np.trapezoid(density, scores**2 / 2) / area
        bin_centres = (np.arange(len(histograms[key])) + 0.5) * 2 / len(histograms[key]) - 1
        assert abs(area) == pytest.approx(1)
        assert mean == pytest.approx(np.average(bin_centres, weights=histograms[key]), abs=0.005)


def test_accuracy_plot_shows_table_values_beside_their_labels(findings, tables):
    expected = tables["comparison"].query("benchmark == @BENCHMARKS[0]")
    panels = statistical_plots.plot_accuracies(findings, BENCHMARKS[0]).axes
    assert [label.get_text().replace("\n", "") for label in panels[0].get_yticklabels()] == list(expected["recognizer"])
    for axes, key in zip(panels, ["accuracy", "difference"], strict=True):
        np.testing.assert_allclose(axes.lines[0].get_xydata(), np.c_[100 * expected[key], : len(expected)])
        assert axes.get_ylim() == (len(expected) - 0.5, -0.5)
        left, right = axes.get_xlim()
        assert left < 100 * expected[f"{key}_low"].min() and 100 * expected[f"{key}_high"].max() < right


@pytest.mark.parametrize("page", ["report", "private"])
def test_abbreviations_are_defined_before_next_heading(open_page, page):
    browser = open_page(page)
    terms = get_texts(browser, ".terms dt")
    assert len(terms) == len(set(terms))
    assert {"gate", "judge", "identity"} <= set(get_texts(browser, "#summary dt" if page == "report" else "dt"))
    # These are from the licence that the config gives.
    assert find_undefined_abbreviations(browser) <= {"CC", "BY"}


def test_tables_download_as_csv_and_user_text_is_escaped(open_page, tmp_path, tables):
    page = open_page()
    assert len(get_texts(page, "a[download]")) == len(get_texts(page, "table")) > 15
    assert not page.find_elements("css selector", "script, main i, main u, h1 b")
    page.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page.find_element("css selector", "a[download='groups.csv']").click()
    WebDriverWait(page, timeout=20, poll_frequency=0.05).until(lambda _: (tmp_path / "groups.csv").exists())
    csv_data = pd.read_csv(tmp_path / "groups.csv")
    assert csv_data["group"].tolist() == [f"'{GROUPS[0]}", *GROUPS[1:]]
    assert csv_data["rejected"].tolist() == tables["groups"]["rejected"].tolist()


def test_report_is_self_contained_and_has_no_personal_data(open_page, output_directory):
    page = open_page()
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert page.execute_script(
        "return [...document.links].every(a => a.download || document.getElementById(a.hash.slice(1)))"
    )
    csv_data = page.execute_script(
        "return [...document.querySelectorAll('[download]')].map(a => atob(a.href.split(',')[1]))"
    )
    for text in (output_directory / "report.html").read_text("utf-8"), *csv_data:
        assert not re.search("Realperson|/home/jane", text)
    assert not {"nan", "None", "nan%", "inf"} & set(
        get_texts(page, "main")[0].replace("None to", "").replace("\tNone", "").split()
    )
    assert page.get_log("browser") == []


@pytest.mark.parametrize("page", ["report", "private"])
@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_page_fits_viewport_and_navigation_is_sticky(open_page, page, width):
    browser = open_page(page, width)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    link = browser.find_elements("css selector", "nav a")[3]
    link.click()
    box = "return document.querySelector(arguments[0]).getBoundingClientRect()"
    navigation, target = (browser.execute_script(box, item) for item in ("nav", link.get_attribute("hash")))
    assert browser.execute_script("return scrollY") > 900
    assert navigation["top"] == 0
    assert navigation["bottom"] <= target["top"] < 100


@pytest.mark.parametrize("page", ["report", "private"])
def test_print_layout_fits_a4_width(open_page, page):
    browser = open_page(page, PAPER_WIDTH)
    edges = (
        "return [...document.querySelectorAll('table, img, .pair')].map(e => [e.id, e.getBoundingClientRect().right])"
    )
    assert [name for name, right in browser.execute_script(edges) if right > PAPER_WIDTH + 1] == []
    assert not browser.find_element("tag name", "nav").is_displayed()
    if page == "report":
        assert {*BENCHMARKS, "Average"} <= set(get_texts(browser, "[id^=table-verification] th"))


def test_private_pairs_show_file_names_and_gate_verdict(open_page, findings):
    page = open_page("private")
    for name in "copied", "leaky", "fresh.seed1":
        withheld = pd.read_csv(
            next(file for file in findings.list_files("withheld") if file.stem == name), index_col="name"
        )
        pairs = [pair.split("\n") for pair in get_texts(page, f"[id='pairs-{name}'] .pair")]
        assert len(pairs) >= 24
        for verdict, *lines in pairs:
            _, identity, image_name, _, source_identity, source_name = filter(None, lines)
            assert (
                image_name.startswith(identity)
                and source_name.startswith(source_identity)
                and source_identity.startswith(REAL_IDENTITY_NAME)
            )
            assert verdict.startswith("withheld: " if image_name in withheld.index else "passed.")
    assert "a likely match" in get_texts(page, "#pairs-leaky figcaption")[0]
    verdicts = get_texts(page, "#pairs-copied figcaption")
    assert any("a possible match" in item for item in verdicts)
    assert sum(item.startswith("withheld: a copy of a source picture") for item in verdicts) == 3
    # The scores of these images are below the threshold.
    assert sum(item.startswith("withheld: another image of its identity is a copy") for item in verdicts) == 2 * 3
