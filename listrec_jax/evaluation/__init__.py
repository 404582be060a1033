"""Ranking metrics, set metrics, significance tests and the evaluator."""
