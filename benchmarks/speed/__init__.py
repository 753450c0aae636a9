"""Times our networks here and in tuned PyTorch."""
