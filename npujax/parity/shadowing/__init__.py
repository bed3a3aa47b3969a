"""Repeating each npu op on the CPU, and judging the difference."""
