"""Near-duplicate detection on pixels, under rotation, reflection, cropping and rescaling.

`search` summarises the images that `originals` reads, and finds candidate pairs on small square
previews (`candidates`, then `screening`). `confirmation` compares a pair at full resolution, and
`keepers` decides which file of each group stays.

Matrices [3, 3] are in the previews' unit frames, from −1 to 1, and take a point of the second
image of a pair to the same point of the first.
"""
