"""The models of `predict_ratings` and `predict_clicks`. Items have the role of lists in their `Feedback`."""
