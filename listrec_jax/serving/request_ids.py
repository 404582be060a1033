"""Normalizes the ids in the arguments of a request or an edit, and looks them up."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeGuard

import pandas as pd

from listrec_jax._internal.logs import logger
from listrec_jax.data.dataset import Vocabulary
from listrec_jax.data.ids import normalize_ids, strip_formatting
from listrec_jax.errors import ListrecError
from listrec_jax.serving.request import ById, Ids

MAX_ID_LENGTH = 4096  # Of an id that is not in the tables. Results repeat an id in every row.
_MAX_IDS_IN_MESSAGE = 10
_SEPARATORS = re.compile(r"[,;|\t\r\n]")


def parse_ids(values: object, argument: str) -> list[str]:
    """Returns one id or many as normalized text. An error names `argument`."""
    try:
        return normalize_ids(values)
    except ListrecError as error:
        raise ListrecError(f"`{argument}`: {error}") from error


def parse_id(value: object, argument: str) -> str:
    """Returns exactly one id as normalized text."""
    return parse_ids([value], argument)[0]


def is_missing(value: object) -> bool:
    """Returns whether `value` is None, NaN or NA."""
    return pd.api.types.is_scalar(value) and pd.isna(value)


def is_keyed(value: object) -> TypeGuard[ById[Ids]]:
    """Returns whether `value` maps keys to collections of ids: a mapping, or a Series of collections."""
    if isinstance(value, pd.Series):
        return value.dtype.kind == "O" and any(map(pd.api.types.is_list_like, value))
    return isinstance(value, Mapping)


def get_stored_id(vocabulary: Vocabulary, normalized_id: str) -> str:
    """Returns the id as `vocabulary` spells it."""
    if normalized_id in vocabulary.index or (index := vocabulary.find_index(normalized_id)) is None:
        return normalized_id
    return vocabulary.ids[index].as_py()


def parse_keys[Value](mapping: ById[Value], vocabulary: Vocabulary, argument: str) -> dict[str, Value]:
    """Returns `mapping` keyed by stored id."""
    if not isinstance(mapping, Mapping | pd.Series):
        raise ListrecError(f"`{argument}` must be a dict or a pandas Series, got {mapping!r:.80}")
    parsed = {}
    for key, value in mapping.items():
        stored_id = get_stored_id(vocabulary, parse_id(key, argument))
        if stored_id in parsed:
            raise ListrecError(f"`{argument}` has more than one key for the id {stored_id!r}")
        parsed[stored_id] = value
    return parsed


def find_indices(vocabulary: Vocabulary, ids: Iterable[str]) -> tuple[list[int], list[str]]:
    """Returns the indices of the normalized `ids` that `vocabulary` has, and the unknown ids."""
    indices, unknown_ids = [], []
    for normalized_id in ids:
        if (index := vocabulary.find_index(normalized_id)) is None:
            unknown_ids.append(normalized_id)
        else:
            indices.append(index)
    return indices, unknown_ids


def format_ids(ids: list[str]) -> str:
    """Returns the first few `ids`, for an error message."""
    suffix = ", …" if len(ids) > _MAX_IDS_IN_MESSAGE else ""
    return ", ".join(map(repr, ids[:_MAX_IDS_IN_MESSAGE])) + suffix


def log_skipped_ids(skipped_counts: Mapping[str, int]) -> None:
    """Logs how many unknown ids each argument had."""
    for argument, count in skipped_counts.items():
        if count:
            noun = ("value" if argument == "where" else "id") + "s" * (count != 1)
            logger.warning("skipped %s unknown %s in %s", f"{count:,}", noun, argument)


def check_spelling(vocabulary: Vocabulary, unknown_ids: Iterable[str], argument: str) -> None:
    """Raises `ListrecError` if an id differs from a known one only in formatting, or joins several.

    Skipping such an id would drop a restriction.
    """
    for unknown_id in unknown_ids:
        for field in (unknown_id, *_SEPARATORS.split(unknown_id)):
            if known_id := vocabulary.ids_by_plain_form.get(strip_formatting(field)):
                raise ListrecError(
                    f"`{argument}` has the unknown id {unknown_id!r}, which resembles {known_id!r}; "
                    "give each id separately, spelled as in the training data"
                )
