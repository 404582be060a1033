"""Scores, masks and blocked top-k selection."""
