"""The exceptions raised for mistakes that a user can correct."""

import difflib
from collections.abc import Iterable


class ListrecError(ValueError):
    """Invalid input or an invalid request. The command line prints the message without a traceback."""


class UnsupportedError(ListrecError):
    """The model does not support the operation, or cannot be trained on the data."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> ListrecError:
    """Returns an error for a mistyped `name` that suggests the closest of `known_names`.

    >>> make_unknown_name_error("config", "lyre", ["lire", "bpr"])
    ListrecError("unknown config 'lyre'; did you mean 'lire'?")
    """
    known_names = sorted(known_names)
    matches = difflib.get_close_matches(name, known_names, n=1, cutoff=0.5)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(known_names)}"
    return ListrecError(f"unknown {kind} {name!r}; {hint}")
