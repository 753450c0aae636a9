"""Feature files, and what is computed directly from them: neighbours, search and novelty."""
