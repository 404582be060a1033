"""Names the output directory of an experiment, and protects other files from being overwritten."""

import datetime
import os
import re
import secrets
from contextlib import AbstractContextManager
from pathlib import Path

from listrec_jax._internal.buckets import to_location
from listrec_jax.storage import mirror

type WorkdirLike = str | os.PathLike[str] | None
"""An output directory, or None for a new one under `runs/`."""


def to_directory_name(label: str) -> str:
    return re.sub(r"[^\w=.-]+", "_", label).strip("._")


def open_workdir(workdir: WorkdirLike, label: str) -> AbstractContextManager[Path]:
    """Opens `workdir` or, if it is None, a unique path that starts with `runs/{label}`."""
    if workdir is not None:
        return mirror.open_directory(to_location(workdir, "workdir"))
    timestamp = f"{datetime.datetime.now():%Y%m%d-%H%M%S}"
    return mirror.open_directory(
        Path("runs") / f"{to_directory_name(label)}-{timestamp}-{secrets.token_hex(4)}"
    )
