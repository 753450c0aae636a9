"""Exports with a classifier or clusters on top."""
