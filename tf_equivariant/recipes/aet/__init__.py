"""Auto-encoding transformations (AETv1 and AETv2): features from predicting homographies."""
