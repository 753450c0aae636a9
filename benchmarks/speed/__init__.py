"""Times the papers' networks here, in tuned PyTorch and in stock Keras."""
