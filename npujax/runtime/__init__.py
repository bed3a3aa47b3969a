"""Runs graphs: the passes, compilation, the cache of programs, execution and the counters."""
