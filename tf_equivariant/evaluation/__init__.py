"""Scores of exports and of feature files."""
