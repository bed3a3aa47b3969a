"""From one torch call to nodes of the graph."""
