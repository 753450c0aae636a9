"""What every other package uses: errors, settings, storage, progress and hardware."""
