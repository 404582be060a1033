"""Converts text in any script to word counts."""

import functools
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from scipy.sparse import csr_array

from listrec_jax._internal import csr

# Characters of the scripts that are written without spaces.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]"
_WORD = regex.compile(rf"{_LETTER}+", regex.V1)
_BIGRAM = regex.compile(rf"{_UNSPACED}{{2}}|(?<!{_UNSPACED}){_UNSPACED}", regex.V1)
_ASCII_WORD = regex.compile("[a-z0-9]+", regex.ASCII)

MAX_DOCUMENT_FRACTION = 0.25  # A word in more of the texts is a stop word, in any language.
MIN_DOCUMENTS_TO_PRUNE = 100  # With fewer texts, document frequencies are too noisy to drop words by.
HASHED_WORD_COUNT = 2**22
_BATCH_SIZE = 10_000


def tokenize_text(text: str) -> list[str]:
    """Returns lowercase words and, for scripts without spaces, overlapping character bigrams.

    >>> tokenize_text("Odyssée: 航海记")
    ['odyssée', '航海', '海记']
    """
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    text = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(text) + _BIGRAM.findall(text, overlapped=True)


def join_texts(titles: pa.LargeStringArray, texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """Returns each title followed by its text."""
    joined = pc.binary_join_element_wise(titles, texts, pa.scalar(" ", pa.large_string()))
    return pc.utf8_trim_whitespace(joined)


def hash_words(texts: pa.Array) -> csr_array:
    """Returns [texts, HASHED_WORD_COUNT] ones. A word has the same column in every run and process."""
    rows = [
        [zlib.crc32(word.encode()) % HASHED_WORD_COUNT for word in tokenize_text(text)]
        for text in texts.to_pylist()
    ]
    return csr.from_rows(rows, HASHED_WORD_COUNT)


class Corpus:
    """One text for each item, which may be empty. Words are counted on first use."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts.cast(pa.large_string()).fill_null("")

    @classmethod
    def make_empty(cls, item_count: int) -> "Corpus":
        return cls(pa.nulls(item_count))

    @functools.cached_property
    def counts(self) -> csr_array:
        """[items, words], without the words that are too rare or too common to distinguish items."""
        batches = (self.texts.slice(start, _BATCH_SIZE) for start in range(0, len(self.texts), _BATCH_SIZE))
        documents = pa.chunked_array(
            [pa.array(map(tokenize_text, batch.to_pylist()), pa.list_(pa.string())) for batch in batches]
        )
        words = pc.list_flatten(documents).dictionary_encode().combine_chunks()
        document_lengths = pc.list_value_length(documents).to_numpy()
        counts = csr.build_csr(document_lengths, words.indices.to_numpy().copy(), len(words.dictionary))
        counts.sum_duplicates()
        document_count = np.count_nonzero(document_lengths)
        if document_count < MIN_DOCUMENTS_TO_PRUNE:
            return counts
        frequencies = csr.count_per_column(counts)
        return counts[:, (frequencies > 1) & (frequencies <= MAX_DOCUMENT_FRACTION * document_count)]

    @property
    def has_text(self) -> bool:
        return self.counts.nnz > 0
