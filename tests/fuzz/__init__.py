"""Random programs of views and writes, held to the CPU bit for bit."""
