"""The supervised baseline, which is an upper bound for the self-supervised methods."""
