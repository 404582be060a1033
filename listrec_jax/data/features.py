"""Categories and numbers as the inputs of a model: the attributes of users and lists, and a click's context.

A column is a sparse matrix with a row for each entity. A number is an entry at index 0, and a category an
entry of 1 at its hash. The matrices therefore need no vocabulary, and hold no text.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax._internal.resources import MAX_INDEX
from listrec_jax.data.categories import parse_number, split_values

NUMBER_INDEX = 0
MIN_ROW_COUNT = 2  # A category of one row would only identify that row.
MAX_CATEGORY_COUNT = 512  # The most frequent ones of each column are kept.
MAX_EXACT_NUMBER_COUNT = 32  # Each number of a column with no more is a feature, as a category is.
QUANTILE_COUNT = 8

type Attributes = Mapping[str, csr_array]
"""By column name, the result of `hash_attributes`."""


def hash_attributes(texts_by_name: Mapping[str, pa.Array]) -> Attributes:
    """Converts columns of stored attributes, each of which has any number of values."""
    return {name: _hash_column(texts) for name, texts in texts_by_name.items()}


def _hash_column(texts: pa.Array) -> csr_array:
    encoded = texts.dictionary_encode()
    rows = [_hash_values(split_values(text)) for text in encoded.dictionary.to_pylist()]
    indices = [index for row in rows for index in row]
    values = np.array([value for row in rows for value in row.values()], np.float64)
    distinct = csr.build_csr(np.array([len(row) for row in rows], int), indices, MAX_INDEX, values)
    return csr.take_rows(distinct, encoded.indices.to_numpy())


def _hash_values(values: list[str]) -> dict[int, float]:
    """Several numbers in one cell are ids of categories."""
    if len(values) == 1 and (number := parse_number(values[0])) is not None:
        return {NUMBER_INDEX: number}
    return {1 + zlib.crc32(value.encode()) % (MAX_INDEX - 1): 1.0 for value in sorted(values)}


def take_attribute_rows(attributes: Attributes, rows: np.ndarray) -> Attributes:
    """Takes a boolean mask, or indices, where −1 has no values."""
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    return {name: csr.take_rows(column, rows) for name, column in attributes.items()}


def override_attributes(stored: Attributes, given: Attributes) -> Attributes:
    """Returns `stored`, in which each cell that has a value in `given` is replaced."""

    def override_column(column: csr_array, given_column: csr_array) -> csr_array:
        is_kept = csr.repeat_per_entry(column, csr.count_per_row(given_column) == 0)
        return csr.concatenate_rows(csr.filter_entries(column, is_kept), given_column)

    return {
        name: override_column(column, given[name]) if name in given else column
        for name, column in stored.items()
    }


class ColumnFeatures(NamedTuple):
    """The features of one column: its categories, and then its knots."""

    hashes: np.ndarray  # Ascending.
    knots: np.ndarray  # Ascending. A number is divided linearly between the two nearest.

    @classmethod
    def from_column(cls, column: csr_array) -> Self:
        is_number = column.indices == NUMBER_INDEX
        hashes, counts = np.unique(column.indices[~is_number], return_counts=True)
        kept = np.argsort(-counts, kind="stable")[:MAX_CATEGORY_COUNT]
        knots = np.unique(numbers := column.data[is_number])
        if len(knots) > MAX_EXACT_NUMBER_COUNT:
            knots = np.unique(np.quantile(numbers, (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT))
        return cls(np.sort(hashes[kept[counts[kept] >= MIN_ROW_COUNT]]), knots)

    @property
    def feature_count(self) -> int:
        return len(self.hashes) + len(self.knots)

    def encode_column(self, column: csr_array) -> csr_array:
        """Returns [rows, features]. A row sums to 1, or is empty if it has no known value."""
        known = csr.filter_entries(column, np.isin(column.indices, self.hashes))
        positions = np.searchsorted(self.hashes, known.indices)
        categories = csr.build_csr(csr.count_per_row(known), positions, self.feature_count)
        numbers = csr.filter_entries(column, (column.indices == NUMBER_INDEX) & bool(len(self.knots)))
        if not numbers.nnz:
            return csr.divide_by_row_count(categories)
        fractions, lower = np.modf(np.interp(numbers.data, self.knots, np.arange(len(self.knots))))
        weights = np.column_stack([1 - fractions, fractions]).astype(np.float32).ravel()
        indices = (len(self.hashes) + lower[:, None] + [0, 1]).ravel()
        knots = csr.build_csr(2 * csr.count_per_row(numbers), indices, self.feature_count, weights)
        return csr.concatenate_rows(
            csr.divide_by_row_count(categories), csr.filter_entries(knots, weights > 0)
        )

    def list_values(self) -> csr_array:
        """Returns a column with a row for each feature, which has just that value."""
        indices = np.concatenate([self.hashes, np.full(len(self.knots), NUMBER_INDEX)])
        values = np.concatenate([np.ones(len(self.hashes)), self.knots])
        return csr.build_csr(np.ones(len(indices), int), indices, MAX_INDEX, values)


@dataclasses.dataclass(frozen=True, eq=False)
class AttributeEncoder:
    """Converts attributes to a matrix. A missing value, or one that training lacked, has no entry.

    >>> attributes = hash_attributes({"age": pa.array(["20", "30", ""])})
    >>> encoder = AttributeEncoder.from_attributes(attributes)
    >>> encoder.encode_attributes(hash_attributes({"age": pa.array(["27.5", "?"])}), 2).toarray().tolist()
    [[0.25, 0.75], [0.0, 0.0]]
    """

    columns: dict[str, ColumnFeatures]

    @classmethod
    def from_attributes(cls, attributes: Attributes) -> Self:
        """Returns the encoder of the values in the training data."""
        columns = {name: ColumnFeatures.from_column(attributes[name]) for name in sorted(attributes)}
        return cls({name: column for name, column in columns.items() if column.feature_count})

    @property
    def feature_count(self) -> int:
        return sum(column.feature_count for column in self.columns.values())

    @property
    def column_slices(self) -> dict[str, slice]:
        """The features of each column."""
        stops = np.cumsum([column.feature_count for column in self.columns.values()]).tolist()
        return {
            name: slice(stop - column.feature_count, stop)
            for (name, column), stop in zip(self.columns.items(), stops, strict=True)
        }

    def encode_attributes(self, attributes: Attributes, row_count: int) -> csr_array:
        """Returns [row_count, features]."""
        features = csr.get_shared_empty(row_count, self.feature_count)
        for name, positions in self.column_slices.items():
            if name in attributes:
                part = self.columns[name].encode_column(attributes[name])
                counts, indices = csr.count_per_row(part), part.indices + positions.start
                features = csr.concatenate_rows(
                    features, csr.build_csr(counts, indices, self.feature_count, part.data)
                )
        return features

    def transfer_table(self, previous: "AttributeEncoder", table: np.ndarray) -> np.ndarray:
        """Returns a row for each feature, from a `table` with one for each of `previous`. A new one is 0."""
        blocks = [
            previous.encode_attributes({name: column.list_values()}, column.feature_count) @ table
            for name, column in self.columns.items()
        ]
        return np.concatenate(blocks)
