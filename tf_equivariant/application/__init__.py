"""The labelling application: the report's page, served on loopback, with its labels on disk."""
