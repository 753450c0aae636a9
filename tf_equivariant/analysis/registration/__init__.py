"""Registering stacks. Nothing here imports TensorFlow unless a model is given."""
