"""SavedModel exports: writing, loading and serving them."""
