"""Two models that predict the next entry of a history. They are modules for `register_listwise`."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from listrec_jax import nn
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.sequences import Sequences
from listrec_jax.types import PyTree

EMBEDDING_STD = 0.02


class LireSeq(nnx.Module):
    """Lire's idea applied to a history: an entry's weight depends on its distance from the end."""

    def __init__(
        self,
        data: Feedback,
        *,
        rngs: nnx.Rngs,
        dim: int,
        max_length: int,
        heads: int = 4,
        dropout: float = 0.3,
        time_gaps: bool = True,
    ) -> None:
        self.list_embeddings = nnx.Param(EMBEDDING_STD * rngs.params.normal((data.list_count, dim)))
        self.list_biases = nnx.Param(jnp.zeros((data.list_count, 1)))
        self.gap_embedding = nn.GapEmbedding(dim) if time_gaps else None
        self.attention = nn.DistanceAttention(dim, max_length, heads)
        self.feed_forward = nn.FeedForward(dim, rngs=rngs)
        self.output_scale = nnx.Param(jnp.ones(dim))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def encode_history(self, lists: Sequences) -> jax.Array:
        inputs = nn.normalize_layer(self.list_embeddings[lists.indices])
        if self.gap_embedding is not None:
            inputs += self.gap_embedding(lists)
        inputs = self.dropout(inputs)
        mixed = nn.normalize_layer(0.5 * inputs + 2 * self.dropout(self.attention(inputs, lists)))
        outputs = self.output_scale * nn.normalize_layer(mixed + self.dropout(self.feed_forward(mixed)))
        return jnp.pad(outputs, ((0, 0), (0, 0), (0, 1)), constant_values=1)  # The 1 multiplies the bias.

    def encode_lists(self, lists: jax.Array) -> jax.Array:
        return jnp.concatenate([self.list_embeddings[lists], self.list_biases[lists]], axis=1)


class SasRec(nnx.Module):
    """SASRec (Kang and McAuley, 2018), with a layer norm before each sublayer."""

    def __init__(
        self,
        data: Feedback,
        *,
        rngs: nnx.Rngs,
        dim: int,
        max_length: int,
        layers: int = 2,
        heads: int = 1,
        dropout: float = 0.5,
    ) -> None:
        self.list_embeddings = nnx.Param(EMBEDDING_STD * rngs.params.normal((data.list_count, dim)))
        self.position_vectors = nnx.Param(EMBEDDING_STD * rngs.params.normal((max_length, dim)))
        self.attentions = nnx.List([nn.SelfAttention(dim, heads, rngs=rngs) for _ in range(layers)])
        self.feed_forwards = nnx.List([nn.FeedForward(dim, rngs=rngs) for _ in range(layers)])
        self.output_scale = nnx.Param(jnp.ones(dim))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def encode_history(self, lists: Sequences) -> jax.Array:
        vectors = self.list_embeddings[lists.indices] * self.list_embeddings.shape[1] ** 0.5
        vectors = self.dropout(vectors + self.position_vectors[lists.positions])
        for attention, feed_forward in zip(self.attentions, self.feed_forwards, strict=True):
            vectors += self.dropout(attention(nn.normalize_layer(vectors), lists))
            vectors += self.dropout(feed_forward(nn.normalize_layer(vectors)))
        return self.output_scale * nn.normalize_layer(vectors)

    def encode_lists(self, lists: jax.Array) -> jax.Array:
        return self.list_embeddings[lists]


def make_optimizer(step_size: float, *, decay: float = 0.1) -> optax.GradientTransformation:
    """Returns AdamW that decays the list embeddings alone."""

    def select_embeddings(params: PyTree) -> PyTree:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "list_embeddings", params)

    return optax.adamw(step_size, weight_decay=decay, mask=select_embeddings)
