"""The immutable state from which requests are answered."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog
from listrec_jax.data.interactions import UNKNOWN_USER_INDEX, Histories
from listrec_jax.models import operations
from listrec_jax.models.base import Model
from listrec_jax.models.blend import build_stored_model
from listrec_jax.serving import visibility
from listrec_jax.serving.encoding import EncodedRequest, RequestContext, RequestEncoder
from listrec_jax.serving.event_histories import EventView
from listrec_jax.serving.request import Request
from listrec_jax.storage.artifact import ModelArtifact
from listrec_jax.storage.log.entries import ModelVersion
from listrec_jax.storage.log.events import EventIndex
from listrec_jax.types import PyTree


class UnknownItems(NamedTuple):
    """What the log says about items that the model does not know."""

    by_list: Mapping[str, frozenset[str]] = MappingProxyType({})  # Those of each edited list that has any.
    hidden: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """One version of a run. An edit creates a new snapshot, so a request in progress sees one version."""

    trained: ModelArtifact
    artifact: ModelArtifact  # The same, with the edits.
    model: Model
    prepared_state: PyTree
    context: RequestContext
    version: ModelVersion
    events: EventIndex  # All snapshots of a model share it, and it changes in place.
    unknown_items: UnknownItems = dataclasses.field(default_factory=UnknownItems)

    @classmethod
    def from_artifact(cls, artifact: ModelArtifact, version: ModelVersion) -> Self:
        model = build_stored_model(artifact.settings, artifact.data)
        context = _build_context(artifact, artifact, model)
        return cls(
            artifact, artifact, model, model.prepare_state(artifact.state), context, version, EventIndex()
        )

    @property
    def catalog(self) -> Catalog:
        return self.artifact.catalog

    @property
    def user_events(self) -> EventView:
        return EventView(self.events, self.version)

    def encode_request(self, request: Request) -> EncodedRequest:
        return RequestEncoder(self.context, self.user_events, request).encode_request()

    def with_model(self, artifact: ModelArtifact, model: Model, prepared_state: PyTree) -> Self:
        """Returns the snapshot after lists were added or changed."""
        context = _build_context(self.trained, artifact, model)
        return dataclasses.replace(
            self, artifact=artifact, model=model, prepared_state=prepared_state, context=context
        )

    def with_trained_catalog(self, catalog: Catalog) -> Self:
        """Returns this snapshot, which has no edits, with other ids of users."""
        trained = dataclasses.replace(self.trained, catalog=catalog)
        return dataclasses.replace(self, trained=trained).with_model(trained, self.model, self.prepared_state)

    def with_restrictions(self, catalog: Catalog) -> Self:
        """Returns the snapshot for a catalog that differs only in what it hides."""
        artifact = dataclasses.replace(self.artifact, catalog=catalog)
        context = dataclasses.replace(
            self.context,
            catalog=catalog,
            candidate_mask=visibility.find_candidates(artifact, operations.find_scorable_lists(self.model)),
            is_private_item=visibility.find_private_items(self.trained.catalog, artifact),
        )
        return dataclasses.replace(self, artifact=artifact, context=context)


def _build_context(trained: ModelArtifact, artifact: ModelArtifact, model: Model) -> RequestContext:
    """Merges the training data with the held-out feedback, in the shape of the possibly edited catalog."""
    data, catalog = artifact.data, artifact.catalog
    user_count = len(catalog.users)
    shape = user_count, len(catalog.lists)
    is_scorable = operations.find_scorable_lists(model)

    extra_lists = csr.resize_csr(artifact.unseen_lists, *shape) + catalog.owned
    extra_lists = csr.filter_entries(extra_lists, is_scorable[extra_lists.indices])
    user_lists = csr.to_binary(csr.resize_csr(data.follows, *shape) + extra_lists)
    user_items = data.consumed + artifact.unseen_items if artifact.unseen_items.nnz else data.consumed

    trained_users = np.arange(data.user_count)
    trained_histories = Histories(trained_users, data.consumed, data.follows, np.ones(data.user_count, bool))
    added_users = 0, user_count - data.user_count
    return RequestContext(
        catalog=catalog,
        user_items=csr.resize_csr(user_items, user_count, data.item_count),
        user_lists=user_lists,
        item_order=trained.item_order,
        list_order=trained.list_order,
        disliked_lists=csr.resize_csr(artifact.disliked_lists, *shape),
        has_trained_embedding=np.pad(operations.find_usable_histories(model, trained_histories), added_users),
        training_indices=np.pad(trained_users, added_users, constant_values=UNKNOWN_USER_INDEX),
        candidate_mask=visibility.find_candidates(artifact, is_scorable),
        is_private_item=visibility.find_private_items(trained.catalog, artifact),
        data=data,
    )
