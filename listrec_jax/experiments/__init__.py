"""Training runs, comparisons, searches and their reports."""
