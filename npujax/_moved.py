"""The modules that pickles of earlier releases name. Importing one gives the module that has its names now."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    **dict.fromkeys(("device", "device.ops", "parity.ascend_harness")),  # Packages, which hold no names.
    "device.compile": "compile.backend",
    "device.explain": "runtime.explain",
    "device.formats": "tensor.formats",
    "device.generator": "backend.generator",
    "device.named": "patches.named",
    "device.ops.ascend_adam": "ops.ascend_adam",
    "device.patches": "patches.tensors",
    "device.transfer": "tensor.transfer",
    "settings": "config.settings",
    **{
        f"parity.ascend_harness.{name}": f"harness.{name}"
        for name in ("common_utils", "decorator", "testcase")
    },
}


class Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if package == "npujax" and rest in MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        if (new := MOVED[module.__name__.partition(".")[2]]) is not None:
            sys.modules[module.__name__] = importlib.import_module(f"npujax.{new}")
