"""Names the output directory of an experiment, and protects other files from being overwritten."""

import datetime
import os
import re
import secrets
from pathlib import Path

from listrec_jax._internal.paths import to_local_path

type WorkdirLike = str | os.PathLike[str] | None
"""An output directory, or None for a new one under `runs/`."""


def to_directory_name(label: str) -> str:
    return re.sub(r"[^\w=.-]+", "_", label).strip("._")


def resolve_workdir(workdir: WorkdirLike, label: str) -> Path:
    """Returns `workdir` as a path or, if it is None, a unique path that starts with `runs/{label}`."""
    if workdir is not None:
        return to_local_path(workdir, "workdir")
    timestamp = f"{datetime.datetime.now():%Y%m%d-%H%M%S}"
    return Path("runs") / f"{to_directory_name(label)}-{timestamp}-{secrets.token_hex(4)}"
