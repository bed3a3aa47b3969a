"""`make bench`. See docs/performance.md for the method."""
