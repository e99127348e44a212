"""A plug-in for test_slurm.py, whose training is interrupted in three ways and then fails with an error."""

import os
import signal
import subprocess
import time
from pathlib import Path

from synthfaces.core.errors import StudyError
from synthfaces.methods import GeneratorMethod, register


@register("interrupted")
class InterruptedGenerator(GeneratorMethod):
    def train(self, job):
        with Path("attempts.txt").open("a") as file:
            file.write(os.environ["SLURM_JOB_ID"] + "\n")
        match len(Path("attempts.txt").read_text().split()):
            case 1:
                subprocess.run(["scontrol", "update", f"JobId={os.environ['SLURM_JOB_ID']}", "EndTime=now"], check=True)
            case 2:
                options = ["--partition=urgent", "--nodes=2", "--exclusive", "--chdir=/", "--output=/dev/null"]
                subprocess.run(["sbatch", *options, "--wrap=true"], check=True)
            case 3:
                # As the kernel's OOM killer does.
                os.kill(os.getpid(), signal.SIGKILL)
            case _:
                raise StudyError("the loss is not finite")
        time.sleep(300)
        raise StudyError("SLURM did not stop the job")
