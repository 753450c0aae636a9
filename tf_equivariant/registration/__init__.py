"""Image registration: of two images, of a movie's frames, and to an upright pose."""
