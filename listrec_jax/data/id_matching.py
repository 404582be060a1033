"""Matches the ids of two catalogs, and converts arrays from the indices of one to those of the other."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog, Vocabulary
from listrec_jax.data.indexing import UNKNOWN_INDEX


@dataclasses.dataclass(frozen=True, eq=False)
class IndexMapping:
    """The correspondence between a source vocabulary and a target vocabulary."""

    source_indices: np.ndarray  # [target ids] index in the source, or UNKNOWN_INDEX
    target_indices: np.ndarray  # [source ids] index in the target, or UNKNOWN_INDEX

    @classmethod
    def from_vocabularies(cls, source: Vocabulary, target: Vocabulary) -> Self:
        source_indices = np.array(pc.index_in(target.ids, source.ids).fill_null(UNKNOWN_INDEX))
        target_indices = np.array(pc.index_in(source.ids, target.ids).fill_null(UNKNOWN_INDEX))
        for alias, source_index in source.aliases.items():
            target_index = target.index.get(alias)
            if (
                target_index is not None
                and source_indices[target_index] == target_indices[source_index] == UNKNOWN_INDEX
            ):
                source_indices[target_index], target_indices[source_index] = source_index, target_index
        return cls(source_indices, target_indices)

    @property
    def is_matched(self) -> np.ndarray:
        """[target ids] whether the source has the id."""
        return self.source_indices != UNKNOWN_INDEX

    def invert(self) -> Self:
        return type(self)(self.target_indices, self.source_indices)

    def map_table(self, table: np.ndarray, defaults: np.ndarray) -> np.ndarray:
        """Returns `defaults` [target ids, ...] with the rows of `table` [source ids, ...] for matched ids."""
        mapped = np.array(defaults)
        mapped[self.is_matched] = table[self.source_indices[self.is_matched]]
        return mapped

    def map_rows(self, matrix: csr_array) -> csr_array:
        """Returns [target ids, n] for `matrix` [source ids, n]. The row of an unmatched id is empty."""
        return csr.take_rows(matrix, self.source_indices)

    def map_columns(self, matrix: csr_array) -> csr_array:
        """Returns [n, target ids] for `matrix` [n, source ids], without the entries of unmatched ids."""
        return self.map_entries(matrix).sorted_indices()

    def map_entries(self, matrix: csr_array) -> csr_array:
        """Like `map_columns`, but each row keeps the order of its entries."""
        kept = csr.filter_entries(matrix, self.target_indices[matrix.indices] != UNKNOWN_INDEX)
        columns = self.target_indices[kept.indices]
        return csr.build_csr(csr.count_per_row(kept), columns, len(self.source_indices), kept.data)


class CatalogMapping(NamedTuple):
    """Matches the ids of two catalogs."""

    users: IndexMapping
    lists: IndexMapping
    items: IndexMapping

    @classmethod
    def from_catalogs(cls, source: Catalog, target: Catalog) -> "CatalogMapping":
        return cls(
            IndexMapping.from_vocabularies(source.users, target.users),
            IndexMapping.from_vocabularies(source.lists, target.lists),
            IndexMapping.from_vocabularies(source.items, target.items),
        )

    def map_follows(self, follows: csr_array) -> csr_array:
        """Converts a [users, lists] matrix."""
        return self.lists.map_columns(self.users.map_rows(follows))

    def map_consumed(self, consumed: csr_array) -> csr_array:
        """Converts a [users, items] matrix."""
        return self.items.map_columns(self.users.map_rows(consumed))

    def map_list_items(self, list_items: csr_array) -> csr_array:
        """Converts a [lists, items] matrix."""
        return self.items.map_columns(self.lists.map_rows(list_items))
