"""Images from files, arrays and TFDS, as uint8 at a model's size."""
