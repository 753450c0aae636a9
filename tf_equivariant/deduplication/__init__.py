"""Near-duplicate detection on pixels, under rotation, reflection, cropping and rescaling.

`originals` reads each image and makes a small square preview. `candidates` proposes pairs from
invariant descriptors of the previews, and `search` keeps those that correlate. `alignment`
registers a pair at full resolution, and `confirmation` tests its residuals. `duplicates` is the
verb, and decides which file of each group stays.

Outside `alignment`, a matrix [3, 3] is in the previews' unit frames, from −1 to 1. It takes a point
of the second image of a pair to the same point of the first.
"""
