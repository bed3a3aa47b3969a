"""Comparing the npu with the CPU."""
