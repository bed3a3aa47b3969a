"""Options of the compile backend."""
