"""The backbones trained on labels, as a bound for the other methods."""
