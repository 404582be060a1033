"""Converts a public data set to and from TFDS records: one for each user, list and item."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal import csr
from listrec_jax.data.dataset import NO_OWNER, Catalog, Dataset, Pairs, Vocabulary
from listrec_jax.data.text import Corpus

type Record = Mapping[str, int | str | bytes]

RECORD_KINDS = ("users", "lists", "items")
_RELATIONS = ("consumed", "follows")
_PAIR_DTYPES = {"targets": np.int32, "times": np.float64, "split_indices": np.int8}
# Arrays are stored as bytes, because TFDS has no float64 feature and decodes sequences element by element.
BYTES_FIELDS = (
    *("id", "title", "text", "items", "positions"),
    *(f"{relation}_{column}" for relation in _RELATIONS for column in _PAIR_DTYPES),
)


def generate_records(dataset: Dataset, kind: str) -> Iterator[tuple[int, Record]]:
    """Yields the index and the record of each user, list or item."""
    vocabulary = getattr(dataset.catalog, kind)
    generators = {
        "users": _generate_user_fields,
        "lists": _generate_list_fields,
        "items": _generate_item_fields,
    }
    rows = zip(
        vocabulary.ids.to_pylist(), vocabulary.titles.to_pylist(), generators[kind](dataset), strict=True
    )
    empty_record = dict.fromkeys(BYTES_FIELDS, b"")
    for index, (record_id, title, fields) in enumerate(rows):
        yield index, {**empty_record, "index": index, "id": record_id, "title": title, **fields}


def restore_dataset(records: Mapping[str, Sequence[Record]], notes: dict[str, int]) -> Dataset:
    """Takes the records of each kind in index order. No public data set has owners or private lists."""
    users, lists, items = (
        Vocabulary(_gather_text(records[kind], "id"), _gather_text(records[kind], "title"))
        for kind in RECORD_KINDS
    )
    item_positions = csr.build_csr(
        _count_indices(records["lists"], "items"),
        _concatenate_arrays(records["lists"], "items", np.int32),
        len(items),
        _concatenate_arrays(records["lists"], "positions", np.int32),
    )
    return Dataset(
        catalog=Catalog(users, lists, items, np.full(len(lists), NO_OWNER), np.ones(len(lists), bool)),
        item_positions=item_positions,
        consumed=_restore_pairs(records["users"], "consumed"),
        follows=_restore_pairs(records["users"], "follows"),
        corpus=Corpus(_gather_text(records["items"], "text")),
        notes=notes,
    )


def _generate_item_fields(dataset: Dataset) -> Iterator[Record]:
    return ({"text": text.as_py()} for text in dataset.corpus.texts)


def _generate_list_fields(dataset: Dataset) -> Iterator[Record]:
    for index in range(len(dataset.catalog.lists)):
        items, positions = csr.get_row(dataset.item_positions, index)
        yield {"items": items.astype(np.int32).tobytes(), "positions": positions.astype(np.int32).tobytes()}


def _generate_user_fields(dataset: Dataset) -> Iterator[Record]:
    user_count = len(dataset.catalog.users)
    arrays_by_field = {}
    for relation in _RELATIONS:
        pairs = getattr(dataset, relation)
        first_rows = np.searchsorted(pairs.users, np.arange(1, user_count))
        for column, dtype in _PAIR_DTYPES.items():
            if (values := getattr(pairs, column)) is not None:
                arrays_by_field[f"{relation}_{column}"] = np.split(values.astype(dtype), first_rows)
    for user in range(user_count):
        yield {field: arrays[user].tobytes() for field, arrays in arrays_by_field.items()}


def _restore_pairs(user_records: Sequence[Record], relation: str) -> Pairs:
    targets, times, split_indices = (
        _concatenate_arrays(user_records, f"{relation}_{column}", dtype)
        for column, dtype in _PAIR_DTYPES.items()
    )
    pair_counts = _count_indices(user_records, f"{relation}_targets")
    users = np.repeat(np.arange(len(user_records), dtype=np.int32), pair_counts)
    return Pairs(users, targets, times if len(times) else None, split_indices if len(split_indices) else None)


def _gather_bytes(records: Sequence[Record], field: str) -> pa.LargeBinaryArray:
    return pa.array([record[field] for record in records], pa.large_binary())


def _gather_text(records: Sequence[Record], field: str) -> pa.LargeStringArray:
    return _gather_bytes(records, field).cast(pa.large_string())


def _concatenate_arrays(records: Sequence[Record], field: str, dtype: type[np.generic]) -> np.ndarray:
    return np.frombuffer(bytearray().join(_gather_bytes(records, field).to_pylist()), dtype)


def _count_indices(records: Sequence[Record], field: str) -> np.ndarray:
    """Returns the length of each record's int32 array."""
    return pc.binary_length(_gather_bytes(records, field)).to_numpy() // np.dtype(np.int32).itemsize
