"""The benchmarks' figures: their data file, and the page and charts that are drawn from it."""
