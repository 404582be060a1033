"""Starts a model from the state of an earlier run, whose users, lists and items have other indices."""

from listrec_jax.models.warm_start import baselines, lire, lire_plus  # noqa: F401 (they register functions)
from listrec_jax.models.warm_start.transfer import IncompatibleStateError as IncompatibleStateError
from listrec_jax.models.warm_start.transfer import PreviousState as PreviousState
from listrec_jax.models.warm_start.transfer import adapt_model as adapt_model
from listrec_jax.models.warm_start.transfer import transfer_state as transfer_state
from listrec_jax.models.warm_start.transfer import weight_similar_lists as weight_similar_lists
