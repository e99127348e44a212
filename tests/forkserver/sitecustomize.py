"""Hands Snakemake and its script jobs to the fork server of the test session; see server.py.

Python imports this module at start-up in every process that has this directory on PYTHONPATH.
"""

import json
import os
import socket
import sys


def is_forkable(arguments):
    if not os.environ.get("TEST_FORK_SERVER") or "SLURM_JOB_ID" in os.environ or not arguments:
        return False
    return arguments[:2] == ["-m", "snakemake"] or "/.snakemake/scripts/" in arguments[0]


def run_in_fork_server(arguments):
    """Run `python ARGUMENTS` in a child of the server, on this process's standard streams. Return its exit code."""
    request = {"arguments": arguments, "cwd": os.getcwd(), "environment": dict(os.environ), "path": sys.path}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ["TEST_FORK_SERVER"])
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        return int(connection.recv(16) or 1)


if is_forkable(sys.orig_argv[1:]):
    os._exit(run_in_fork_server(sys.orig_argv[1:]))
