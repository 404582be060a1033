"""The models of the task `predict_ratings`. Items have the role of lists in their `Feedback`."""
