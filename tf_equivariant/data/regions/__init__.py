"""Regions: objects and tiles of an image, as the items of a data set.

The image that they lie in is their *frame*, and a region's id is `FRAME#N`. `source.RegionFolder`
is the data source, and `boxes.Regions` what a catalog knows of its regions.
"""
