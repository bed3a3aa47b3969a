"""Start-up: what happens at each milestone of `npujax.backend.lifecycle`."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import _npujax_boot
from npujax import npu
from npujax.backend import lifecycle, registration
from npujax.integrations.imports import after_import
from npujax.patches.table import TABLE
from npujax.runtime.recorder import recorder
from npujax.tensor import dtypes

_kernels: Any = None


def _load() -> None:
    global _kernels
    from npujax import ops
    from npujax.dispatch import autocast, define, kernels, whole
    from npujax.runtime import cache
    from npujax.runtime.programs import XlaExecutor

    define.lowerings()
    ops.load()
    _kernels, recorder.executor = kernels, XlaExecutor()
    atexit.register(recorder.at_exit)
    cache.seal()
    autocast.register()
    whole.watch_all()
    register_optimizer_step_post_hook(_end_graph)
    if torch.distributed.is_available():
        from npujax.distributed import kernels as collectives

        collectives.register()
        importlib.import_module("npujax.distributed.fused")


def _end_graph(*hook_arguments: Any) -> None:
    """Each step of a training loop is then the same graph, whether or not the loop reads its loss."""
    if not torch.compiler.is_compiling():
        recorder.submit()


def _integrate(package: str) -> None:
    importlib.import_module(f"npujax.integrations.{package}").install()


def install() -> None:
    registration.register(npu, lambda op: _kernels.kernel_for(op))
    if torch.distributed.is_available():
        from npujax.distributed import backend

        backend.register()
    lifecycle.loaded.actions += dtypes.load, _load
    for milestone, patches in TABLE.items():
        milestone.actions += [patch.apply for patch in patches]
    lifecycle.registered.reach()
    for package in ("triton", "vllm_ascend"):
        after_import(package, functools.partial(_integrate, package))
    if (folder := os.environ.get(_npujax_boot.AUDIT)) and os.path.isdir(folder):
        from npujax.audit import agent

        agent.start(Path(folder))
