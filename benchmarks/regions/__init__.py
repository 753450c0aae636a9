"""Benchmarks of `--objects` and `--tiles`: `cells`, `detector`, `defects` and `memory`."""
