"""The parts of the built-in neural models: Flax NNX modules, and the declarations of sparse signals."""

from listrec_jax.nn.attention import (
    DistanceAttention,
    FeedForward,
    GapEmbedding,
    SelfAttention,
    normalize_layer,
)
from listrec_jax.nn.gates import GatedSignals
from listrec_jax.nn.pooling import AttentionPooling, pool_vectors
from listrec_jax.nn.signals import FriendSignal, ItemSignal, ListSignal, Transform, find_neighbors

__all__ = [
    "AttentionPooling",
    "DistanceAttention",
    "FeedForward",
    "FriendSignal",
    "GapEmbedding",
    "GatedSignals",
    "ItemSignal",
    "ListSignal",
    "SelfAttention",
    "Transform",
    "find_neighbors",
    "normalize_layer",
    "pool_vectors",
]
