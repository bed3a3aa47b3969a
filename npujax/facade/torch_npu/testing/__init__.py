"""Ascend's test harness."""
