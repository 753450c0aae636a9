"""AETv2 and AETv1: features from decoding homographies."""
