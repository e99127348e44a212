"""The warnings in the report's summary."""

import json

from synthfaces.report.release_summary import get_summary_warnings
from synthfaces.report.results import StudyResults
from synthfaces.study.validation import load_study

STUDY = {
    "datasets": {"real": {"path": "orl:train"}, "fake": {"generator": "gan"}},
    "generators": {"gan": {"train_on": "real"}},
    "recognizers": {"dlib": {"weights": "dlib"}},
    "evaluation": {"judges": "dlib"},
}


def get_warning_text(directory, collapsed_fraction, ada_p):
    summaries = {
        "realism": [
            {"rows": [{"dataset": name, "collapsed_identities": collapsed_fraction} for name in ("real", "fake")]}
        ],
        "trainings": [{"name": "gan", "curves": [{"ada_p": ada_p}, {"ada_p": 0.1}]}],
    }
    for kind, rows in summaries.items():
        for index, row in enumerate(rows):
            (directory / f"{kind}{index}").write_text(json.dumps(row))
    return " ".join(
        get_summary_warnings(StudyResults(load_study(STUDY), lambda kind: sorted(directory.glob(f"{kind}*"))))
    )


def test_summary_warns_of_mode_collapse_and_saturated_ada(tmp_path):
    warnings = get_warning_text(tmp_path, collapsed_fraction=0.6, ada_p=0.8)
    assert "fake has collapsed within classes: in 60% of its identities" in warnings
    assert "real has collapsed" not in warnings
    assert "reached its cap in gan" in warnings
    assert get_warning_text(tmp_path, collapsed_fraction=0.05, ada_p=0.5) == ""
