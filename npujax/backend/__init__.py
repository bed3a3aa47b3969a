"""Registering with torch, the current device, and all that is private to torch."""
