"""One command from images to a report."""
