"""Checkpoints on disk: finding, reading, patching and checking them. Nothing here loads torch."""
