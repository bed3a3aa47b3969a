"""Starting a benchmark's process on this checkout, or on an earlier release to compare it with."""

from __future__ import annotations

import os
from pathlib import Path


def environment(release: Path | None, **variables: str) -> dict[str, str]:
    """For `python -P`, which keeps the working directory from hiding the release's `npujax`."""
    folders = [release.resolve()] if release else []
    return (
        os.environ
        | variables
        | {"PYTHONPATH": os.pathsep.join(map(str, [*folders, Path(__file__).parents[1]]))}
    )
