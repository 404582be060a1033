"""Lire+: users are encoded from their histories, and sparse signals supplement a low-rank score.

`scoring` has the score, `signals` declares the signals, and `features` computes the other inputs. `rounds`
trains on the devices, with batches from `sampling`, `aggregation` and `objective`. `scorer` scores in NumPy.
"""
