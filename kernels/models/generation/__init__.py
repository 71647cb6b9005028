"""`generate()` on CUDA graphs that were captured beforehand."""
