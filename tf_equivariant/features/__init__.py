"""Feature files, and what is computed directly from them."""
