"""Log-posteriors and losses as pure functions of arrays. Equation numbers are those of Liu's thesis.

Each function takes one example, or a batch with any leading dimensions that broadcast. Each works under
`jax.jit`, `jax.vmap` and `jax.grad`. A log-posterior is maximized, and a loss is minimized.
"""

import jax
import jax.numpy as jnp

from listrec_jax._internal.arrays import get_full_precision, get_namespace
from listrec_jax.types import Array, Scalar

DISTANCE_EPSILON = 1e-4  # Added under the square root, whose gradient is infinite at 0.


@jax.custom_jvp
def _compute_log_sigmoid(margin: jax.Array) -> jax.Array:
    """Returns ln σ(margin). Its derivative is one sigmoid, where that of JAX's also evaluates the value."""
    return jax.nn.log_sigmoid(margin)


_compute_log_sigmoid.defjvps(lambda tangent, _, margin: tangent * jax.nn.sigmoid(-margin))


def compute_score(user_embedding: Array, list_embedding: Array) -> jax.Array:
    """Returns the dot product x = w·g of two [..., dim] embeddings, in full float32 precision."""
    return jnp.vecdot(user_embedding, list_embedding, precision=get_full_precision())


def compute_pairwise_log_likelihood(positive_score: Array, negative_score: Array) -> jax.Array:
    """Returns ln σ(x_ui − x_uj), the log-probability that the positive is preferred to the negative.

    >>> print(f"{compute_pairwise_log_likelihood(2.0, 2.0):.4f}")
    -0.6931
    """
    return _compute_log_sigmoid(jnp.subtract(positive_score, negative_score))


def compute_log_prior(*embeddings: Array, l2: Scalar) -> jax.Array:
    """Returns −λ‖Θ‖², where Θ is the given [..., dim] embeddings and λ is `l2`."""
    return jnp.multiply(-l2, sum(jnp.sum(embedding * embedding, axis=-1) for embedding in embeddings))


def compute_bpr_log_posterior(
    user_embedding: Array, positive_embedding: Array, negative_embedding: Array, *, l2: Scalar
) -> jax.Array:
    """Returns BPR's log-posterior for a triple (equation 2.1).

        ln σ(w_u·g_i − w_u·g_j) − λ(‖w_u‖² + ‖g_i‖² + ‖g_j‖²)

    With item embeddings h in place of g, it is also the item term of Lire's log-posterior (2.7).

    Args:
        user_embedding: w_u, [..., dim].
        positive_embedding: g_i of a list that the user follows, [..., dim].
        negative_embedding: g_j of a list that the user does not follow, [..., dim].
        l2: λ.

    Returns:
        The log-posterior of each triple, [...].

    >>> user, positive, negative = jnp.array([[1.0, 0.0], [1.0, 1.0], [0.0, 1.0]])
    >>> print(f"{compute_bpr_log_posterior(user, positive, negative, l2=0.01):.4f}")
    -0.3533
    >>> print(jax.grad(compute_bpr_log_posterior)(user, positive, positive + user, l2=0.0) < 0)
    [ True False]
    """
    log_likelihood = compute_pairwise_log_likelihood(
        compute_score(user_embedding, positive_embedding), compute_score(user_embedding, negative_embedding)
    )
    return log_likelihood + compute_log_prior(user_embedding, positive_embedding, negative_embedding, l2=l2)


def compute_lme_distance(first_embedding: Array, second_embedding: Array) -> Array:
    """Returns Δ = √(‖h_a − h_b‖² + ε) for two [..., dim] embeddings (equation 2.2), with ε = 10⁻⁴."""
    squared_distance = ((first_embedding - second_embedding) ** 2).sum(axis=-1)
    return get_namespace(squared_distance).sqrt(squared_distance + DISTANCE_EPSILON)


def compute_lme_log_posterior(
    item_embedding: Array, successor_embedding: Array, negative_embedding: Array, *, l2: Scalar
) -> jax.Array:
    """Returns the pairwise log-posterior of the latent Markov embedding (equations 2.2 and 2.3).

        ln σ(Δ(h_a, h_n) − Δ(h_a, h_b)) − λ(‖h_a‖² + ‖h_b‖² + ‖h_n‖²)

    The margin is ln P(b after a) − ln P(n after a), in which the normalizer Z(a) cancels.

    Args:
        item_embedding: h_a, [..., dim].
        successor_embedding: h_b of the item after a in a list, [..., dim].
        negative_embedding: h_n of a sampled item, [..., dim].
        l2: λ.

    Returns:
        The log-posterior of each triple, [...].

    >>> item, successor, negative = jnp.array([[0.0, 0.0], [1.0, 0.0], [3.0, 4.0]])
    >>> print(f"{compute_lme_log_posterior(item, successor, negative, l2=0.0):.3f}")
    -0.018
    """
    log_likelihood = compute_pairwise_log_likelihood(
        -compute_lme_distance(item_embedding, successor_embedding),
        -compute_lme_distance(item_embedding, negative_embedding),
    )
    return log_likelihood + compute_log_prior(item_embedding, successor_embedding, negative_embedding, l2=l2)


def compute_lire_list_vector(list_embedding: Array, pooled_embedding: Array) -> Array:
    """Returns the vector whose dot product with w_u is Lire's score of a list (equations 2.4 to 2.6).

        x(u, l) = w_u·(g_l + Σ_i a_i h_{t_i} / Σ_i a_i)

    Args:
        list_embedding: g_l, [..., dim].
        pooled_embedding: the mean of the list's item embeddings h under the position weights a, [..., dim].
    """
    return list_embedding + pooled_embedding


def compute_lire_log_posterior(
    user_embedding: Array,
    positive_embedding: Array,
    negative_embedding: Array,
    positive_pooled_embedding: Array,
    negative_pooled_embedding: Array,
    *,
    l2: Scalar,
) -> jax.Array:
    """Returns the list term of Lire's log-posterior for a triple (equation 2.7).

        ln σ(x(u, i) − x(u, j)) − λ(‖w_u‖² + ‖g_i‖² + ‖g_j‖²)

    x is the score of `compute_lire_list_vector`. The item term is `compute_bpr_log_posterior`, and it
    carries the prior on the item embeddings.

    Args:
        user_embedding: w_u, [..., dim].
        positive_embedding: g_i of a list that the user follows, [..., dim].
        negative_embedding: g_j of a list that the user does not follow, [..., dim].
        positive_pooled_embedding: the weighted mean of the item embeddings of list i, [..., dim].
        negative_pooled_embedding: the same for list j, [..., dim].
        l2: λ.

    Returns:
        The log-posterior of each triple, [...].

    >>> user, zero = jnp.array([1.0, 0.0]), jnp.zeros(2)
    >>> pooled = jnp.average(jnp.array([[2.0, 0.0], [0.0, 2.0]]), axis=0, weights=jnp.ones(2))
    >>> print(f"{compute_lire_log_posterior(user, zero, zero, pooled, zero, l2=0.0):.4f}")
    -0.3133
    """
    log_likelihood = compute_pairwise_log_likelihood(
        compute_score(
            user_embedding, compute_lire_list_vector(positive_embedding, positive_pooled_embedding)
        ),
        compute_score(
            user_embedding, compute_lire_list_vector(negative_embedding, negative_pooled_embedding)
        ),
    )
    return log_likelihood + compute_log_prior(user_embedding, positive_embedding, negative_embedding, l2=l2)


def compute_sampled_softmax_loss(
    logits: Array, target_weights: Array, *, log_correction: Scalar = 0.0, mask: Array | None = None
) -> jax.Array:
    """Returns the weighted cross-entropy of the targets under a softmax over sampled candidates.

        Σ_c y_c · (ln Σ_{k ∈ mask} exp(x_k + r_k) − x_c)

    Args:
        logits: the score x of each candidate, [..., candidates].
        target_weights: y, which is 0 for a candidate that is not a target, [..., candidates].
        log_correction: r, the logarithm of how many lists each candidate represents, which makes the sum an
            unbiased estimate of the full normalizer. It broadcasts against `logits`.
        mask: whether each candidate is part of the normalizer, [..., candidates]. By default all are.

    Returns:
        The loss of each row, [...].

    >>> logits, targets = jnp.zeros(4), jnp.array([1.0, 0.0, 0.0, 0.0])
    >>> print(f"{compute_sampled_softmax_loss(logits, targets):.4f}")
    1.3863
    >>> print(f"{compute_sampled_softmax_loss(logits, targets, mask=jnp.arange(4) < 2):.4f}")
    0.6931
    """
    corrected_logits = logits + log_correction
    if mask is not None:
        # A finite fill keeps the gradient finite in a row that is fully masked.
        corrected_logits = jnp.where(mask, corrected_logits, -1e9)
    log_normalizer = jax.nn.logsumexp(corrected_logits, axis=-1)
    target_logits = jnp.where(target_weights != 0, logits, 0)  # 0 times an infinite logit would be NaN.
    return jnp.sum(target_weights, axis=-1) * log_normalizer - jnp.sum(
        target_weights * target_logits, axis=-1
    )


def compute_softmax_loss(target_logit: Array, negative_logits: Array) -> jax.Array:
    """Returns the cross-entropy of one target under a softmax over itself and its negatives.

        ln(exp(x) + Σ_k exp(x_k)) − x

    Args:
        target_logit: x, [...].
        negative_logits: x_k, [..., negatives].

    >>> print(f"{compute_softmax_loss(0.0, jnp.zeros(3)):.4f}")
    1.3863
    """
    return jax.nn.softplus(jax.nn.logsumexp(negative_logits, axis=-1) - target_logit)
