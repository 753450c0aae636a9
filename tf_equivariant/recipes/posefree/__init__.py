"""Learning what a thing is, apart from which way it lies."""
