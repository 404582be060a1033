"""A complete model from a Flax NNX module that encodes a history.

`network` calls the module and has the loss, `batches` masks and packs the histories, and `model` joins them.
"""
