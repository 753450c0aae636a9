"""The model that registers two images."""
