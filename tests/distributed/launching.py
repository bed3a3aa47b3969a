"""Launching ranks on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT, WORKER = HERE.parents[1], HERE / "worker.py"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*args, port=None):
    address = ("--master-addr", "127.0.0.1", "--master-port", port or free_port())
    return ("-m", "torch.distributed.run", *address, *args)


@contextlib.contextmanager
def started(*args):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NPUJAX_")}
    environment |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "NPUJAX_FALLBACK": "error",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, args)], env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def output(process, succeeds=True):
    text = process.communicate(timeout=600)[0]
    assert (process.returncode == 0) == succeeds, f"exit {process.returncode}\n{text}"
    return text


def launch(*args, succeeds=True):
    with started(*args) as process:
        return output(process, succeeds)
