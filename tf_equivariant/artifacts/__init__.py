"""Stored pickles of a `Model` or an `Encoder` from release 0.1.0 name `artifacts.model`."""
