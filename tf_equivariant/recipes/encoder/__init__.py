"""The convolutional encoder that AET and the supervised baseline share."""
