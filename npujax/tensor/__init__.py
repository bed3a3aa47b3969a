"""Storages, their views, transfers, and the accounts of each device's memory."""
