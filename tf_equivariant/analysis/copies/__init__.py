"""Finds copies of images on their pixels, however they were turned, mirrored, cut or shrunk.

Every image is centred on a square. Matrices [n, 3, 3] are in the squares' unit frames, from −1 to
1, and take a point of the second image of a pair to the same point of the first.
"""
