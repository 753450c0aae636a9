"""Self-supervised dense descriptors for registering two images by a homography."""
