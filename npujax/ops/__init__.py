"""Composites and host ops, one module per family. Importing one registers its ops."""

import importlib
import pkgutil

from npujax.backend import lifecycle


def load() -> None:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)


# A pickle may name one of these modules before the device is loaded, which must not start halfway through it.
lifecycle.loaded.reach()
