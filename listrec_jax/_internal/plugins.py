"""Executes the files that register users' models."""

import runpy
from collections.abc import Iterable
from pathlib import Path

from listrec_jax.errors import ListrecError


def load_plugins(paths: Iterable[Path]) -> None:
    """Executes each file, which registers a model."""
    for path in paths:
        try:
            runpy.run_path(str(path))
        except Exception as error:  # The file is the user's code, so it can raise anything.
            raise ListrecError(f"the plugin {path} cannot be loaded: {error!r}") from error
