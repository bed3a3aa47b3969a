"""torch's own ops, one module for each family."""
