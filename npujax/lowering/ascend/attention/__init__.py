"""Fused attention, and the caches that it reads."""
