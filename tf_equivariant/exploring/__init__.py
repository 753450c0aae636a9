"""What the `explore` verb does, from images to a report.

`choice` picks a method from the images, and `budget` fits the pretrained encoder's work to the time
given. `steps` trains, embeds and clusters, and `state` keeps the folder of results consistent from
one run to the next.
"""

METHODS = ("posefree", "aetv2", "aeae")
PRETRAINED = "facebook/dinov2-small"
