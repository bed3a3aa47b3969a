"""Running a snippet in a process of its own, for what concerns start-up or could take the process down."""

import os
import subprocess
import sys
import textwrap


def python(*args, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NPUJAX_")}
    environment["NPUJAX_CACHE"] = os.environ["NPUJAX_CACHE"]
    return subprocess.run(
        [sys.executable, *args], env=environment | variables, capture_output=True, text=True
    )


def run(code, **variables):
    """The snippet's output. It must exit with 0."""
    done = python("-c", textwrap.dedent(code), **variables)
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout.strip()
