"""Fixtures that all tests share."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import pytest
import torch

from support import ROOT, SHARED, TINY_GENERATOR, create_training_directories
from synthfaces.alignment.importing import import_dataset
from synthfaces.alignment.locator import FaceLocator
from synthfaces.alignment.settings import ImportSettings
from synthfaces.core.faceset import FaceSet
from synthfaces.core.runtime import Runtime
from synthfaces.io import builtin_data
from synthfaces.io.models.embedder import Embedder
from synthfaces.methods.generators.stylegan import WarmStartSettings
from synthfaces.methods.generators.stylegan.warm_start import train_warm_start
from synthfaces.networks.shapes import StyleGanShape

# Tests run in parallel, so busy-waiting OpenMP threads would take CPU time from other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Start the server in tests/forkserver/, and route this session's Snakemake processes and jobs to it."""
    directory = ROOT / "tests/forkserver"
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        socket.create_server(f"{temporary_directory}/socket", family=socket.AF_UNIX) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        server = subprocess.Popen(
            [sys.executable, "-P", directory / "server.py", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
        )
        patch.setenv("TEST_FORK_SERVER", listener.getsockname())
        patch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
        # The command's own server would import the libraries again in every test.
        patch.setenv("SYNTHFACES_FORK_SERVER", "0")
        listener.close()
        yield
        server.kill()
        server.wait()


@pytest.fixture(autouse=True)
def _bypass_fork_server(request, monkeypatch):
    if any(map(request.node.get_closest_marker, ["fresh_interpreter", "slurm", "conda", "gpu"])):
        monkeypatch.delenv("TEST_FORK_SERVER")
        monkeypatch.delenv("SYNTHFACES_FORK_SERVER")


@pytest.fixture(scope="session", autouse=True)
def runtime():
    return Runtime.create("cpu", "fp32", threads=1)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_runtime(request):
    """An fp32 runtime for each device type, whose device is torch's default during the test."""
    runtime = Runtime.create(request.param, "fp32")
    with runtime.device if request.param == "cuda" else nullcontext():
        yield runtime


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The directory of reference values and real faces, which is not part of the repository."""
    if not (SHARED / "reference").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED} is missing")
    return SHARED


@pytest.fixture(scope="session")
def reference(shared):
    return shared / "reference"


@pytest.fixture(scope="session")
def locator(runtime):
    return FaceLocator(runtime)


@pytest.fixture(scope="session")
def orl_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orl")
    builtin_data.unpack_orl(directory / "train", directory / "test", directory / "pairs.txt")
    return directory


@pytest.fixture(scope="session")
def orl_faces(orl_directory, locator):
    """A face set of ten identities with ten aligned images each."""
    import_dataset(
        orl_directory / "test",
        ImportSettings(path="."),
        locator,
        orl_directory / "faces",
        orl_directory / "rejected.csv",
    )
    return FaceSet(orl_directory / "faces")


@pytest.fixture(scope="session")
def dlib(runtime):
    return Embedder("dlib", runtime)


@pytest.fixture(scope="session")
def small_generator(orl_faces, runtime, tmp_path_factory):
    """The weights of a warm-started 32 px generator with ten classes."""
    directory = tmp_path_factory.mktemp("generator")
    shape = StyleGanShape(**TINY_GENERATOR)
    train_warm_start(
        orl_faces,
        shape,
        WarmStartSettings(epochs=40),
        0,
        runtime,
        create_training_directories(directory),
        directory / "generator",
    )
    return directory / "generator"


@pytest.fixture
def training_directories(tmp_path):
    return create_training_directories(tmp_path)
