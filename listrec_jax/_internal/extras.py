"""Imports the libraries that only an extra installs."""

import importlib
from typing import Any

from listrec_jax.errors import ListrecError


def import_extra(module_name: str, extra: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ListrecError(
            f"this needs {module_name.partition('.')[0]}: install the extra `listrec-jax[{extra}]`"
        ) from error
