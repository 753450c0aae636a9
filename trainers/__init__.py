"""Entry points: `python -m trainers.NAME`."""
