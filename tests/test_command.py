"""Tests of `synthfaces run` and `plan`. test_install.py and test_audit_command.py run them on real studies."""

import io
import logging
import os
import signal
import subprocess
import sys
import time

import pytest
from snakemake.cli import get_argument_parser
from snakemake.jobs import Reason
from snakemake.persistence import ParamsChange

from support import write_files
from synthfaces.cli import main
from synthfaces.cli.display import ProgressDisplay, format_failure, format_running_stages
from synthfaces.cli.estimates import TimingHistory, get_workload
from synthfaces.cli.jobs import STAGES, JobAllocation, JobStatus, RunState, TrackedJob
from synthfaces.cli.plan import format_plan
from synthfaces.cli.run import format_output_paths, format_verdicts
from synthfaces.cli.runner import (
    ACTION_OPTIONS,
    LOCKED_MESSAGE,
    OUTPUT_OPTIONS,
    SnakemakeRunner,
    describe_reason,
    find_changed_settings,
)
from synthfaces.core import progress
from synthfaces.core.hashing import hash_library
from synthfaces.core.tables import write_summary
from synthfaces.study.jobs import build_job_spec
from synthfaces.study.paths import get_fingerprint_file
from synthfaces.study.validation import load_study


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def history():
    return TimingHistory()


@pytest.fixture
def job_log(tmp_path, monkeypatch):
    """A file that the library's logger writes to, as in a job."""
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "log", logging.Logger("job"))
    progress.log_to(tmp_path / "job.log", "train generators gan")
    yield tmp_path / "job.log"
    for handler in progress.log.handlers:
        handler.close()


@pytest.fixture
def run_shell_job(tmp_path, monkeypatch):
    """A function that runs a shell command as the only job of a real Snakemake run, and returns the `RunState`."""
    monkeypatch.setattr("synthfaces.cli.runner.get_workflow_root", lambda: tmp_path)
    monkeypatch.setenv("PATH", os.environ["PATH"])
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run_command(command):
        write_files(
            tmp_path, {"workflow/Snakefile": f"rule only:\n    output: 'out'\n    shell: {command!r}\n".encode()}
        )
        runner = SnakemakeRunner(["--cores", "1", "--scheduler", "greedy"])
        runner.run_tracked()
        return runner.state

    yield run_command
    signal.signal(signal.SIGTERM, sigterm_handler)


def log_progress(count, total, seconds, initial_count=0):
    counter = progress.Progress("IDnet: second stage", total, done=initial_count)
    counter.start_time -= seconds
    counter.advance(count, "loss 0.5")


def make_embed_job(image_count=1000, **fields):
    defaults = {"subject": "real", "workload_key": "dlib", "image_count": image_count}
    return TrackedJob("embed", STAGES["embed"], **defaults | fields)


def make_reason(updated_inputs=(), missing_outputs=(), new_params=()):
    reason = Reason()
    reason.updated_input.update(updated_inputs)
    reason.missing_output.update(missing_outputs)
    reason.params_changed = ParamsChange(only_new=set(new_params))
    return reason


def test_job_log_round_trips_progress_warnings_and_error(job_log, history):
    job = make_embed_job(log=job_log)
    log_progress(100, 100, seconds=70)
    history.record_job(job, seconds=72)
    assert (job.read_progress(), history.records["dlib"][1000].work_seconds) == (None, 70)
    progress.log.warning("%s is slow", "a.onnx")
    log_progress(25, 100, seconds=4000)
    os.utime(job_log, (0, time.time() - 1000))
    assert job.read_progress() == ("IDnet: second stage", 0.25, 4000, pytest.approx(11000, abs=60))
    progress.log.error("photos has two columns:\n  one\n  two")
    progress.log.error("a later error")
    assert progress.read_log_messages(job_log, logging.WARNING) == ["a.onnx is slow"]
    assert job.read_error() == ["photos has two columns:", "  one", "  two"]


def test_progress_events_exclude_resumed_units_and_partial_lines(job_log):
    log_progress(0, 100, seconds=5, initial_count=50)
    log_progress(10, 100, seconds=60, initial_count=50)
    assert "60/100 images, 0:01:00 elapsed, 0:04:00 remaining, loss 0.5" in job_log.read_text()
    with job_log.open("a") as file:
        file.write('12:00:00 [train] text\t{"task": "trunc')
    assert progress.read_progress_events(job_log) == [("IDnet: second stage", 0.6, 60, 240)]


def test_failure_shows_cause_and_log_without_traceback(job_log):
    try:
        {}["colour"]
    except KeyError as error:
        progress.log.error("%s", error, exc_info=error)
    job = make_embed_job(status=JobStatus.FAILED, log=job_log)
    state = RunState([job], snakemake_errors=["CalledProcessError in rule embed"])
    assert format_failure(state) == ["Failed: embed real", "  KeyError: 'colour'", "  Log: job.log"]


def test_failure_shows_training_error_instead_of_lost_peer(job_log):
    progress.log.error("rank 1 failed", exc_info=RuntimeError("Connection closed by peer [127.0.0.1]:7590"))
    assert "Connection closed by peer" in make_embed_job(log=job_log).read_error()[-1]
    progress.log.error("the term 'cosface' became nan")
    assert make_embed_job(log=job_log).read_error() == ["the term 'cosface' became nan"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [("kill -KILL $$", "out of memory"), ("exit 137", "out of memory"), ("exit 1", "logged no error")],
)
def test_failure_without_logged_error_is_explained(run_shell_job, tmp_path, command, expected):
    state = run_shell_job(command)
    state.jobs = [make_embed_job(status=JobStatus.FAILED, log=tmp_path / "none.log")]
    _, cause, last_line = format_failure(state, tmp_path / "all.log")
    assert expected in cause
    assert last_line == "Snakemake's output: all.log"


def test_sigterm_marks_run_as_interrupted(run_shell_job):
    state = run_shell_job(f"kill -TERM {os.getpid()}; sleep 0.2; touch out")
    assert (state.interrupted, state.succeeded) == (True, False)


def test_locked_study_suggests_unlock(run_shell_job, tmp_path):
    write_files(tmp_path, {".snakemake/locks/0.output.lock": b"out\n"})
    assert format_failure(run_shell_job("touch out")) == [LOCKED_MESSAGE]


def test_timing_record_persists_and_scales_with_images_and_threads(history, tmp_path):
    (tmp_path / "out").write_bytes(bytes(2000))
    assert history.estimate_job(make_embed_job()).is_rough
    history.record_job(make_embed_job(outputs={0: tmp_path / "out"}), seconds=110)
    with history.file.open("a") as file:
        file.write('{"kind": "trunc')
    reloaded = TimingHistory()
    assert reloaded.estimate_job(make_embed_job(4000, threads=2)) == (10 + 100 * 4 / 2, 8000, False, True)
    assert reloaded.estimate_job(make_embed_job(100_000)).is_rough
    assert reloaded.estimate_job(make_embed_job(workload_key="r100")).is_rough


def test_training_has_no_default_estimate_and_records_time_before_resume(history, tmp_path):
    write_summary(tmp_path / "summary", {"seconds": 900})
    training = TrackedJob("train", STAGES["train"], workload_key="gan", outputs={"summary": tmp_path / "summary"})
    assert not history.estimate_job(training).is_complete
    assert not history.estimate_remaining([training, make_embed_job()], 1).is_complete
    history.record_job(training, seconds=6)
    assert history.estimate_job(training).seconds == 906


def test_unwritable_cache_does_not_raise(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SYNTHFACES_CACHE", str(tmp_path / "file/cache"))
    (history := TimingHistory()).record_job(make_embed_job(), seconds=50)
    assert history.estimate_job(make_embed_job()).seconds == 50


def test_remaining_time_is_bounded_by_cores_and_critical_path(history, job_log):
    history.record_job(make_embed_job(), seconds=100)
    first = make_embed_job()
    independent, dependent = make_embed_job(), make_embed_job(dependencies=[first])
    assert history.estimate_remaining([first, independent], 2).seconds == 100
    assert history.estimate_remaining([first, independent], 1).seconds == 200
    assert history.estimate_remaining([first, dependent], 8).seconds == 200
    log_progress(10, 100, seconds=60)
    first.status, first.log = JobStatus.RUNNING, job_log
    assert history.estimate_remaining([first, dependent], 8).seconds == pytest.approx(540 + 100, abs=30)


def test_workload_key_depends_on_width_but_not_on_epochs(tmp_path):
    source = write_files(tmp_path / "source", dict.fromkeys(["a/1.jpg", "a/2.jpg", "b/1.png", "notes.txt"], b""))

    def get_training_workload(**settings):
        config = {"datasets": {"real": {"path": str(source)}}, "recognizers": {"r": {"train_on": "real"} | settings}}
        study, wildcards = load_study(config), {"section": "recognizers", "name": "r"}
        return get_workload(study, "train", wildcards, build_job_spec(study, wildcards))

    key, image_count = get_training_workload(epochs=50)
    assert image_count == 150
    assert get_training_workload(epochs=100, learning_rate=0.01) == (key, 300)
    assert get_training_workload(epochs=50, width=8)[0] != key


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (make_reason(missing_outputs=["results/tables"]), "not made yet"),
        (make_reason(updated_inputs=[get_fingerprint_file("datasets", "real")]), "the source's files have changed"),
        (
            make_reason(updated_inputs=[get_fingerprint_file("verdicts", "fake")]),
            "the inputs of a verdict have changed",
        ),
        (make_reason(updated_inputs=["r50.onnx"]), "r50.onnx has changed"),
        (make_reason(new_params=["{'epochs': 3}"]), "settings or method have changed"),
        (make_reason(new_params=[repr(hash_library())]), "synthfaces has changed"),
        (make_reason(), ""),
    ],
)
def test_describe_reason(reason, expected):
    assert describe_reason(reason) == expected


def test_changed_settings_use_config_keys():
    def dump_settings(**overrides):
        return load_study({"datasets": {"a": {"path": "orl:test"}}} | overrides).model_dump(mode="json")

    recorded_params = ["'a digest'", "not python", repr(dump_settings())]
    assert find_changed_settings(recorded_params, dump_settings()) == []
    settings = dump_settings(privacy={"percentile": 95}, recognizers={"dlib": {"weights": "dlib"}})
    expected = ["recognizers.dlib: added", "privacy.percentile: 99 -> 95"]
    assert find_changed_settings(recorded_params, settings) == expected


def test_plan_of_large_study_fits_on_one_screen(history):
    jobs = [
        TrackedJob("rule", stage, f"set{index}", reason=f"reason {index % 7}", image_count=10**6)
        for stage in STAGES.values()
        for index in range(300)
    ]
    state = RunState(jobs, cores=4, changed_settings=[f"key{index}: {'long ' * 50}" for index in range(40)])
    lines = format_plan(state, history, free_bytes=10**9)
    assert len(lines) <= 36
    assert max(map(len, lines)) <= 120
    assert "Warning: the outputs may not fit on the disk." in lines


def test_plan_shows_reasons_dependencies_and_estimates(history):
    training = TrackedJob("train", STAGES["train"], "gan", reason="settings or method have changed")
    training.allocation = JobAllocation(7200, is_measured=True, gpu_count=2, core_count=8, memory_bytes=6e9)
    history.record_job(make_embed_job(), seconds=600)
    dependent = make_embed_job(subject="fake", dependencies=[training])
    state = RunState([make_embed_job(status=JobStatus.UP_TO_DATE), training, dependent])
    lines = [" ".join(line.split()) for line in format_plan(state, history, free_bytes=10**9)]
    assert lines[0] == "2 of 3 jobs would run."
    assert lines[3:5] == ["train 1 ? ? gan: settings or method have changed", "embed 1 10 min <1 MB fake: after train"]
    assert lines[6].startswith("In all: about 10 min on 1 core, plus training")
    assert lines[7] == "? is a training that this machine has not run. On a cluster's GPUs: gan 2.0 h"
    assert lines[8].startswith("Allocation: 4.0 GPU hours, 16 core hours, 6.0 GB of memory")


def test_each_running_stage_has_one_line(job_log):
    log_progress(25, 100, seconds=60)
    training = TrackedJob("train", STAGES["train"], "gan", JobStatus.RUNNING, log=job_log)
    embed_jobs = [make_embed_job(subject=status.name, status=status) for status in [*JobStatus, JobStatus.RUNNING]]
    state = RunState([*embed_jobs, TrackedJob("report", STAGES["report"]), training])
    assert list(format_running_stages(state).values()) == [
        "train    0/1  gan (IDnet: second stage: 25%, 3 min left)",
        "embed    1/5  RUNNING",
    ]


@pytest.mark.parametrize(("max_lines", "min_expected", "max_expected"), [(16, 10, 16), (3, 3, 3), (None, 96, 110)])
def test_pipe_output_is_bounded_over_two_days(history, max_lines, min_expected, max_expected):
    state, pipe = RunState([make_embed_job(status=JobStatus.RUNNING)], cores=None), io.StringIO()
    display = ProgressDisplay(pipe, state, history, max_lines)
    for elapsed in range(0, 2 * 86400, 60):
        display.update(elapsed)
    assert min_expected <= len(pipe.getvalue().splitlines()) <= max_expected


def test_terminal_is_redrawn_with_escaped_and_clipped_lines(history, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    state = RunState([make_embed_job(subject="\x1b[2J" + "x" * 200, status=JobStatus.RUNNING)])
    reader, writer = os.openpty()
    with open(writer, "w") as terminal:
        display = ProgressDisplay(terminal, state, history)
        display.update(1)
        first_frame = os.read(reader, 9999).decode()
        display.redraw([])
        assert os.read(reader, 9999) == b"\x1b[2F\x1b[J"
    os.close(reader)
    assert "\x1b" not in first_frame
    assert max(map(len, first_frame.splitlines())) == 79


def test_run_summary_omits_stale_verdicts(tmp_path):
    def make_gate_job(name, job_status, outcome, status, may_be_shared, passed_count):
        verdict = {"dataset": name, "outcome": outcome, "status": status, "may_be_shared": may_be_shared}
        verdict |= {"reason": "of a test", "remedy": "", "power": 0.9 if "cleared" in status else None}
        verdict |= {"identities": 60, "passed_identities": passed_count, "passed_images": passed_count}
        write_summary(tmp_path / name, verdict | {"chance_withheld": 0.03})
        outputs = {"summary": tmp_path / name, "withheld": tmp_path / "matches" / name}
        return TrackedJob("gate", STAGES["audit"], name, job_status, outputs)

    state = RunState(
        [
            make_gate_job("a", JobStatus.DONE, "no sign of real people", "cleared", "yes", 58),
            make_gate_job("b", JobStatus.UP_TO_DATE, "real people found", "leaks", "no", 0),
            make_gate_job("c", JobStatus.DONE, "could not check", "not checked", "unchecked", 7),
            make_gate_job("d", JobStatus.DONE, "real people found", "partly cleared", "partly", 50),
            make_gate_job("stale", JobStatus.PENDING, "no sign of real people", "cleared", "yes", 60),
        ]
    )
    assert [line for line in format_verdicts(state, tmp_path) if "Because" not in line] == [
        "NO SIGN OF REAL PEOPLE in a",
        "  CLEARED, 58 of 60 identities may be shared (chance withholds about 3%)",
        "REAL PEOPLE FOUND in b",
        "  LEAKS, nothing may be shared",
        "COULD NOT CHECK c",
        "  NOT CHECKED, 7 of 60 identities let through by privacy.allow_unchecked",
        "REAL PEOPLE FOUND in d",
        "  PARTLY CLEARED, only 50 of 60 identities may be shared (chance withholds about 3%)",
    ]
    assert format_output_paths(state) == ["Withheld pictures:  matches"]


def test_empty_release_is_reported_as_nothing_released(tmp_path):
    state = RunState()
    for name, image_count in ("full", 9), ("empty", 0):
        (tmp_path / name).mkdir()
        write_summary(tmp_path / name / "card.json", {"release": {"images": image_count}})
        state.jobs.append(TrackedJob("release", STAGES["release"], name, JobStatus.DONE, {0: tmp_path / name}))
    assert [line.split(":")[0] for line in format_output_paths(state)] == ["Release full", "Nothing released of empty"]


def test_passthrough_options_exist_in_snakemake():
    assert {*ACTION_OPTIONS, *OUTPUT_OPTIONS} <= vars(get_argument_parser().parse_args([])).keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--configfile", "none.yaml"], "none.yaml does not exist"),
        (["plan", "--unlock"], "--unlock is not supported by plan"),
    ],
)
def test_invalid_snakemake_argument_is_reported(capsys, arguments, message):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err


def test_parser_imports_no_third_party_library():
    program = "import sys, synthfaces.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "synthfaces.cli" in modules
    assert not {"snakemake", "pydantic", "pandas", "numpy"} & set(modules)
