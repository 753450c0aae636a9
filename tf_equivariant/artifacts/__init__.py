"""What training leaves for users: exports, and the feature files made with them."""
