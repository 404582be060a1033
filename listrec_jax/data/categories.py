"""Groups lists by the value of one attribute, and finds the groups that a requested value matches."""

import dataclasses
import decimal
import functools
import math
import numbers
import re
from collections import defaultdict
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import csr

NO_CATEGORY = -1
VALUE_SEPARATOR = "|"  # Between the values of one stored attribute.

_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9]\d*))\.0+")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


def canonicalize_text(text: str) -> str:
    """Removes the differences that exporting a typed column introduces.

    >>> [canonicalize_text(text) for text in ("2020.0", "TRUE", " en", "1.10", "007")]
    ['2020', 'true', 'en', '1.10', '007']
    """
    text = text.strip()
    if whole_float := _WHOLE_FLOAT.fullmatch(text):
        return whole_float[1]
    return text.lower() if text.lower() in ("true", "false") else text


def parse_number(text: str) -> float | None:
    """Returns the value of a finite decimal number, or None for any other text."""
    return float(text) if _NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def split_values(text: str) -> list[str]:
    """Returns the canonical values of a stored attribute."""
    return [value for value in map(canonicalize_text, text.split(VALUE_SEPARATOR)) if value]


@dataclasses.dataclass(frozen=True, eq=False)
class Categories:
    """The distinct values of one column. A list can have several, or none."""

    memberships: csr_array  # [lists, categories] ones
    code_by_text: dict[str, int]

    @classmethod
    def from_texts(cls, texts: pa.Array) -> Self:
        """Takes one text per list, which has its values with `VALUE_SEPARATOR` between them."""
        encoded = texts.dictionary_encode()
        code_by_text: dict[str, int] = {}
        rows = [
            [code_by_text.setdefault(value, len(code_by_text)) for value in split_values(text)]
            for text in encoded.dictionary.to_pylist()
        ]
        return cls(csr.from_rows(rows, len(code_by_text))[encoded.indices.to_numpy()], code_by_text)

    @classmethod
    def from_codes(cls, codes: np.ndarray, category_count: int) -> Self:
        """Takes the one category of each list, or NO_CATEGORY."""
        has_category = codes != NO_CATEGORY
        return cls(csr.build_csr(has_category, codes[has_category], category_count), {})

    @functools.cached_property
    def members(self) -> csr_array:
        """[categories, lists] ones."""
        return self.memberships.T.tocsr()

    def find_members(self, codes: list[int]) -> np.ndarray:
        """Returns [lists] whether each list has one of `codes`."""
        is_member = np.zeros(self.memberships.shape[0], bool)
        is_member[csr.take_rows(self.members, np.array(codes, int)).indices] = True
        return is_member

    @functools.cached_property
    def _codes_by_number(self) -> dict[decimal.Decimal, list[int]]:
        codes = defaultdict(list)
        for text, code in self.code_by_text.items():
            if _NUMBER.fullmatch(text):
                codes[decimal.Decimal(text)].append(code)
        return dict(codes)

    def find_codes(self, value: object, text: str) -> list[int]:
        """Returns the categories equal to `value`, whose text form is `text`.

        A number or a boolean matches every spelling of itself. Anything else is compared as text.
        """
        if isinstance(value, bool | np.bool_):
            return [code for key, code in self.code_by_text.items() if _BOOLEANS.get(key.lower()) == value]
        if isinstance(value, numbers.Number) and _NUMBER.fullmatch(text):
            return self._codes_by_number.get(decimal.Decimal(text), [])
        code = self.code_by_text.get(canonicalize_text(text))
        return [] if code is None else [code]
