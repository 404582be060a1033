"""HTML reports, figures, result tables and TensorBoard logs."""
