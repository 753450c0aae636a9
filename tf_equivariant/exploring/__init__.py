"""What the `explore` verb does, from images to a report.

`choice` picks a method from the images, `explore` runs the steps, and `state` keeps the folder of
results consistent from one run to the next.
"""
