"""Jobs on a user's own features: clusters, search and classification."""
