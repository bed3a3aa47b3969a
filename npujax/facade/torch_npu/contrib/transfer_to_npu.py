"""Importing this makes a CUDA program run on the npu."""

from npujax.backend import lifecycle as _lifecycle

_lifecycle.transferred.reach()
