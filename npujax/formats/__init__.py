"""Ascend's storage formats: their shapes, the rules that pick one, and the passes that make them physical."""
