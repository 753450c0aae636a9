"""Clusters features, and keeps the clusters' numbers, names and labels from one run to the next."""
