"""Ascend's fused ops, `torch_npu.npu_*`. Each is one JAX function with a schema."""
