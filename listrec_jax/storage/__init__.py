"""Checkpoints, the run directory, format migrations and atomic writes."""
