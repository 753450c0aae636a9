"""Classifying from a few labels, active learning and finding wrong labels."""
