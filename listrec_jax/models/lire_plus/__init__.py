"""Lire+: users are encoded from their histories, and sparse signals supplement a low-rank score.

`scoring` has the score and `objective` the loss. `features` and `signals` compute their inputs on the host.
`rounds` trains on the devices, with batches from `sampling` and `aggregation` over `training_data`.
`host_scorer` serves, and `device_scorer` validates.
"""
