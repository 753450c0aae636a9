"""Self-supervised image features for TensorFlow and Keras, learned from how images transform.

`train` learns a model, `load` opens one, and `load_keras` gives its encoder to fine-tune. `embed`
computes the features that `cluster`, `classify`, `duplicates` and `SearchIndex` work on, and
`explore` goes from images to clusters in one call. `align` and `register` register images.
"""

import lazy_loader

# The public names are listed in `__init__.pyi`, for type checkers and for this. Each is imported
# on first use, so that a program that needs no TensorFlow does not wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
