"""Reading images from folders, stacks, arrays and TFDS, and preparing them for a model.

`loading.load_dataset` is the way in. It opens a `dataset.Source`, chooses a `format.ImageFormat`
(whose module defines the terms used here), and returns a `dataset.Dataset`. File formats are in
`io`, and label tables in `label_tables`.
"""
