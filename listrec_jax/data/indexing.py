"""Collects the ids of users, lists or items from all tables, and assigns their indices."""

import dataclasses
import functools
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax.data.table import Table

UNKNOWN_INDEX = -1


@dataclasses.dataclass(frozen=True, eq=False)
class IdColumns:
    """The normalized ids of one kind in several tables. A code is an index into `distinct_ids`."""

    column_names: Mapping[str, str]  # by table name
    distinct_ids: pa.StringArray  # includes the empty string if an owner is missing
    codes: Mapping[str, np.ndarray]  # by table name, [rows]

    @functools.cached_property
    def is_in_table(self) -> dict[str, np.ndarray]:
        """By table name, [distinct ids] bool."""
        masks = {name: np.zeros(len(self.distinct_ids), bool) for name in self.codes}
        for name, codes in self.codes.items():
            masks[name][codes] = True
        return masks

    def find_first_row(self, table_name: str, code: int) -> int:
        return int((self.codes[table_name] == code).argmax())


@dataclasses.dataclass(frozen=True, eq=False)
class IdIndex:
    ids: pa.StringArray  # sorted
    indices: Mapping[str, np.ndarray]  # by table name, [rows] index into `ids`, or UNKNOWN_INDEX


def collect_ids(tables: Mapping[str, Table], column_names: Mapping[str, str]) -> IdColumns:
    """Normalizes the id column that `column_names` gives for each table that is present."""
    columns = {
        name: tables[name].get_ids(column, optional=column == "owner_id")
        for name, column in column_names.items()
        if name in tables
    }
    union = pa.concat_arrays([column.dictionary for column in columns.values()]).dictionary_encode()
    boundaries = np.cumsum([len(column.dictionary) for column in columns.values()])
    code_maps = np.split(union.indices.to_numpy(), boundaries[:-1])
    codes = {
        name: code_map[column.indices.to_numpy()]
        for (name, column), code_map in zip(columns.items(), code_maps, strict=True)
    }
    return IdColumns(column_names, union.dictionary, codes)


def assign_indices(columns: IdColumns, referring_tables: Collection[str] = ()) -> IdIndex:
    """Numbers the ids in sorted order. An id that occurs only in `referring_tables` is unknown."""
    masks = [mask for name, mask in columns.is_in_table.items() if name not in referring_tables]
    is_defined = np.any(masks, axis=0) & np.asarray(pc.not_equal(columns.distinct_ids, ""))
    sorted_codes = pc.sort_indices(columns.distinct_ids).to_numpy()
    sorted_codes = sorted_codes[is_defined[sorted_codes]]
    index_by_code = np.full(len(columns.distinct_ids), UNKNOWN_INDEX, np.int32)
    index_by_code[sorted_codes] = np.arange(len(sorted_codes))
    indices = {name: index_by_code[codes] for name, codes in columns.codes.items()}
    return IdIndex(columns.distinct_ids.take(sorted_codes), indices)
