"""Scripts that measure what the docs report: `python -m benchmarks.NAME`."""
