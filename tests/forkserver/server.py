"""A fork server for the workflow tests, whose jobs would otherwise spend most of their time importing libraries.

Only third-party libraries are preloaded, so every job still imports synthfaces from its own checkout. The demo, the
SLURM tests and the tests marked `fresh_interpreter` start their jobs as users do.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback

PRELOADED_MODULES = [
    "facenet_pytorch", "jinja2", "matplotlib.pyplot", "pandas", "pyarrow.parquet", "pydantic", "safetensors.torch",
    "scipy.stats", "seaborn", "sklearn.linear_model", "snakemake.api", "snakemake.cli", "snakemake.workflow",
    "torch._dynamo",
]  # fmt: skip


def kill_on_disconnect(connection):
    """Kill this process group when the client is killed."""
    connection.recv(1)
    os.killpg(0, signal.SIGKILL)


def run_python(arguments):
    """Run a script or `-m MODULE` as the interpreter would, and return the exit code."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(arguments[0]))
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as exit_request:
        if isinstance(exit_request.code, int | None):
            return exit_request.code or 0
        print(exit_request.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve_client(connection):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for target, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    request = json.loads(connection.makefile("rb").readline())
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    threading.Thread(target=kill_on_disconnect, args=[connection], daemon=True).start()
    exit_code = run_python(request["arguments"])
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    connection.sendall(str(exit_code).encode())


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    gc.freeze()
    # The kernel reaps the children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    serve_client(connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
