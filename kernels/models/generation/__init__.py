"""`generate()` on CUDA graphs that were captured beforehand."""

MOST_BATCH = 64  # that graphs serve, unless a larger one is asked for
