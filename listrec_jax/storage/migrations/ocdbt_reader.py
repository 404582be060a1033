"""Reads the arrays of a format 1 checkpoint with TensorStore.

As a script, `python ocdbt_reader.py DIRECTORY KEY...` writes them to standard output as an .npz archive.
"""

import io
import subprocess
import sys

import numpy as np


def read_arrays(directory: str, keys: list[str]) -> dict[str, np.ndarray]:
    import tensorstore

    kvstore = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{directory}/"}}
    stores = {key: tensorstore.open({"driver": "zarr", "kvstore": kvstore | {"path": key}}) for key in keys}
    return {key: store.result().read().result() for key, store in stores.items()}


def read_arrays_in_subprocess(directory: str, keys: list[str]) -> dict[str, np.ndarray]:
    """Runs `read_arrays` in a new process. TensorStore aborts in a fork of a process that has used it."""
    reader = subprocess.run(
        [sys.executable, "-P", __file__, directory, *keys], capture_output=True, check=False
    )
    if reader.returncode:
        raise ValueError(reader.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return dict(np.load(io.BytesIO(reader.stdout)))


if __name__ == "__main__":
    np.savez(sys.stdout.buffer, allow_pickle=False, **read_arrays(sys.argv[1], sys.argv[2:]))
