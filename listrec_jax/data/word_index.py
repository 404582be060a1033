"""Matches a query with texts by the TF-IDF cosine of their words, whatever their case and accents."""

import collections
import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import numpy as np
import pyarrow as pa
import regex
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.text import tokenize_text

MIN_TYPO_LENGTH, MAX_TYPO_LENGTH = 4, 30  # A shorter word is one edit from too many others.
ALPHABET_SIZE = 64
_ACCENTS = regex.compile("[\u0300-\u036f]")
_UNDECOMPOSED_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "\u0131": "i"})


def split_words(text: str) -> list[str]:
    """Returns the distinct words, without accents.

    >>> split_words("Björk: MØ & Motörhead")
    ['bjork', 'mo', 'motorhead']
    """
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(
            _UNDECOMPOSED_LETTERS
        )
    return list(dict.fromkeys(tokenize_text(text)))


@dataclasses.dataclass(frozen=True, eq=False)
class WordIndex:
    columns: Mapping[str, int]  # By word, its row in `postings`.
    weights: np.ndarray  # [words] inverse document frequency
    postings: csr_array  # [words, texts] the unit vectors of the texts

    @classmethod
    def from_texts(cls, texts: pa.Array, others: "WordIndex | None" = None) -> Self:
        """The weights also count the texts of `others`."""
        columns: dict[str, int] = {}
        rows = [
            [columns.setdefault(word, len(columns)) for word in split_words(text)]
            for text in texts.to_pylist()
        ]
        words = csr.from_rows(rows, len(columns))
        frequencies, text_count = csr.count_per_column(words), len(texts)
        if others is not None:
            frequencies += np.array([len(others.find_texts(word)) for word in columns], int)
            text_count += others.postings.shape[1]
        weights = np.log1p(text_count * csr.compute_inverse_power(frequencies))
        return cls(columns, weights, csr.normalize_rows(csr.scale_entries(words, columns=weights)).T.tocsr())

    @functools.cached_property
    def alphabet(self) -> list[str]:
        return [letter for letter, _ in collections.Counter("".join(self.columns)).most_common(ALPHABET_SIZE)]

    def find_texts(self, word: str) -> np.ndarray:
        column = self.columns.get(word)
        return np.zeros(0, int) if column is None else csr.get_row(self.postings, column)[0]

    def compute_cosines(self, words: Iterable[str], is_used: np.ndarray) -> np.ndarray:
        """Returns [texts], and 0 where `is_used` is False. A word that no used text has counts as rare."""
        cosines, squared_norm = np.zeros(self.postings.shape[1], np.float32), 0.0
        for word in words:
            weight = np.log1p(len(cosines))
            if is_used[self.find_texts(word)].any():
                texts, values = csr.get_row(self.postings, self.columns[word])
                weight = self.weights[self.columns[word]]
                cosines[texts] += weight * values
            squared_norm += weight**2
        return cosines * is_used / np.float32(max(squared_norm, csr.MIN_NORM) ** 0.5)


def correct_typo(word: str, alphabet: Iterable[str], count_texts: Callable[[str], int]) -> str:
    """Returns `word` if a text has it, and otherwise the commonest word that is one edit from it."""
    if count_texts(word) or not (MIN_TYPO_LENGTH <= len(word) <= MAX_TYPO_LENGTH and word.isalpha()):
        return word
    splits = [(word[:index], word[index:]) for index in range(len(word) + 1)]
    variants = {start + end[1:] for start, end in splits} | {
        start + end[1::-1] + end[2:] for start, end in splits
    }
    variants |= {
        start + letter + end[skipped:] for letter in alphabet for start, end in splits for skipped in (0, 1)
    }
    return max([word, *sorted(variants)], key=count_texts)
