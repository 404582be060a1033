"""Separates the pairs that a run has seen, itself or through a run that it started from, from the others."""

import dataclasses
import functools

import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data import splits
from listrec_jax.data.dataset import Catalog, Dataset, Vocabulary
from listrec_jax.data.id_matching import CatalogMapping, IndexMapping
from listrec_jax.storage.finished_run import FinishedRun
from listrec_jax.storage.lineage import hash_pairs


@dataclasses.dataclass(frozen=True, eq=False)
class MatchedRun:
    """A finished run, matched by id with the catalog of other data. Matrices use that catalog's indices."""

    run: FinishedRun
    catalog: Catalog

    @functools.cached_property
    def mapping(self) -> CatalogMapping:
        return CatalogMapping.from_catalogs(self.run.artifact.catalog, self.catalog)

    @functools.cached_property
    def people(self) -> IndexMapping:
        """Matches the rows of the profiles."""
        no_people = Vocabulary(self.catalog.users.ids[:0])
        return IndexMapping.from_vocabularies(
            self.run.artifact.catalog.people or no_people, self.catalog.people or no_people
        )

    @functools.cached_property
    def trained_follows(self) -> csr_array:
        """[users, lists], owned lists included."""
        return self.mapping.map_follows(self.run.artifact.data.follows)

    @functools.cached_property
    def trained_consumed(self) -> csr_array:
        """[users, items]"""
        return self.mapping.map_consumed(self.run.artifact.data.consumed)

    def select_unseen_follows(self, follows: csr_array) -> csr_array:
        """Returns the entries of `follows` [users, lists] that have not influenced the run."""
        past_follows = self.run.record.lineage.past_follows
        return self._remove_hashed(
            csr.remove_entries(follows, self.trained_follows), self.catalog.lists, past_follows
        )

    def select_unseen_consumed(self, consumed: csr_array, list_items: csr_array) -> csr_array:
        """Returns the entries of `consumed` [users, items] that have not influenced the run.

        A model can derive a user's items from their lists, so an item of a seen list counts as seen.
        """
        past_consumed = self.run.record.lineage.past_consumed
        unseen = self._remove_hashed(
            csr.remove_entries(consumed, self.trained_consumed), self.catalog.items, past_consumed
        )
        containing_lists = csr.to_binary(unseen @ list_items.T)
        seen_lists = csr.remove_entries(containing_lists, self.select_unseen_follows(containing_lists))
        return csr.remove_entries(unseen, seen_lists @ list_items)

    def select_unseen_pairs(self, pairs: csr_array, list_items: csr_array, *, are_items: bool) -> csr_array:
        """Returns the unseen entries of `pairs`: [users, items] if `are_items`, else [users, lists]."""
        return (
            self.select_unseen_consumed(pairs, list_items) if are_items else self.select_unseen_follows(pairs)
        )

    def select_unseen_targets(self, dataset: Dataset) -> csr_array:
        """Returns the unseen pairs among those that a split of `dataset` can hold out."""
        are_items = not splits.has_followers(dataset)
        return self.select_unseen_pairs(
            splits.get_holdout_candidates(dataset), dataset.item_positions, are_items=are_items
        )

    def hash_past_pairs(self, follows: csr_array, consumed: csr_array) -> tuple[np.ndarray, np.ndarray]:
        """Returns the hashes of the seen follows and consumed pairs, for a run that trains on those given."""
        artifact, lineage = self.run.artifact, self.run.record.lineage
        inverse = CatalogMapping._make(mapping.invert() for mapping in self.mapping)
        dropped_follows = csr.remove_entries(artifact.data.follows, inverse.map_follows(follows))
        dropped_consumed = csr.remove_entries(artifact.data.consumed, inverse.map_consumed(consumed))
        catalog = artifact.catalog
        return (
            np.union1d(lineage.past_follows, hash_pairs(catalog.users, catalog.lists, dropped_follows)),
            np.union1d(lineage.past_consumed, hash_pairs(catalog.users, catalog.items, dropped_consumed)),
        )

    def _remove_hashed(self, pairs: csr_array, targets: Vocabulary, hashes: np.ndarray) -> csr_array:
        if not len(hashes):
            return pairs
        return csr.filter_entries(pairs, ~np.isin(hash_pairs(self.catalog.users, targets, pairs), hashes))
