"""Self-supervised features that are invariant to rotation, reflection and translation."""
