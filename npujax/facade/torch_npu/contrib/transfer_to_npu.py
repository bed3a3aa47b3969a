"""Importing this makes a CUDA program run on the npu."""

from npujax.npu import as_cuda

as_cuda.install()
