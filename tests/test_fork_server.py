"""The command's fork server."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.fresh_interpreter

DRIVER = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import CalledProcessError
from synthfaces.cli.fork_server import run_forked_script

def run_script(job):
    try:
        run_forked_script(*job)
    except CalledProcessError as error:
        return error.returncode
    return 0

with ThreadPoolExecutor(8) as pool:
    print(json.dumps(list(pool.map(run_script, json.loads(sys.argv[1])))))
"""
REPORT_STATE = """
import json, sys, tempfile
is_preloaded = "seaborn" in sys.modules
import threadpoolctl, torch
threads = {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}
state = [is_preloaded, __name__, sorted(threads), tempfile.gettempdir(), torch.cuda._is_in_bad_fork()]
open(f"{tempfile.gettempdir()}/state.json", "w").write(json.dumps(state))
"""
SCRIPTS = {
    "pass": 0,
    "raise SystemExit(3)": 3,
    "raise ValueError": 1,
    "import os; os.kill(os.getpid(), 9)": -9,
    REPORT_STATE: 0,
}


def test_concurrent_jobs_get_their_own_exit_status_and_resources(tmp_path):
    jobs = []
    for index, source in enumerate(SCRIPTS):
        (script := tmp_path / f"{index}.py").write_text(source)
        jobs.append([str(script), 1, str(tmp_path)])
    command = [sys.executable, "-c", DRIVER, json.dumps([*jobs[:-1] * 5, jobs[-1]])]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(process.stdout) == [*list(SCRIPTS.values())[:-1] * 5, 0]
    assert "leak" not in process.stderr
    assert json.loads((tmp_path / "state.json").read_text()) == [True, "__main__", [1], str(tmp_path), False]
