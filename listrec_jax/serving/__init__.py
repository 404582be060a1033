"""Answers requests in ids from a trained run."""
