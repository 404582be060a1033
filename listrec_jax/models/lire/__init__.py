"""Lire, the model of chapter 2 of the thesis."""
