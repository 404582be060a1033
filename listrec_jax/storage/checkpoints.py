"""Checkpoints of pytrees: an Orbax checkpoint of the arrays, and a manifest with the structure and checksums.

Orbax writes each array as one uncompressed Zarr chunk, which NumPy reads back. Loading therefore does not use
TensorStore, which aborts in a forked process.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from listrec_jax._internal import distributed
from listrec_jax.errors import ListrecError
from listrec_jax.storage import files, pytrees
from listrec_jax.storage.atomic import write_atomically
from listrec_jax.storage.class_lookup import ClassFinder
from listrec_jax.storage.files import JsonObject
from listrec_jax.types import PyTree

MANIFEST_FILENAME = "manifest.json"
ARRAYS_DIRECTORY = "arrays"
_READ_SIZE = 2**24


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    tree: dict[str, PyTree]
    metadata: JsonObject


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Writes `checkpoint` atomically to the new `directory`."""
    structure, arrays = pytrees.encode_tree(checkpoint.tree)
    try:
        with write_atomically(directory, is_directory=True) as temporary:
            if arrays:
                _save_arrays(temporary / ARRAYS_DIRECTORY, arrays)
            paths = sorted(filter(Path.is_file, temporary.rglob("*")))
            checksums = {path.relative_to(temporary).as_posix(): compute_checksum(path) for path in paths}
            manifest = {"metadata": checkpoint.metadata, "structure": structure, "checksums": checksums}
            write_manifest(temporary, manifest)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise ListrecError(f"could not write {directory}: {error}. Earlier checkpoints are intact") from error


def load_checkpoint(
    directory: Path, class_finder: ClassFinder | None = None, *, to_device: bool = False
) -> Checkpoint:
    """Verifies and returns the checkpoint in `directory`.

    Its arrays are NumPy arrays, except that `to_device` restores JAX arrays on the default device.
    """
    with report_damage(directory):
        manifest = read_manifest(directory)
        buffers = {}
        for name, checksum in manifest["checksums"].items():
            buffer = np.fromfile(directory / name, np.uint8)
            check_checksum(name, zlib.crc32(buffer.data), checksum)
            if Path(name).name.startswith("0"):  # The only chunk of an array is "0", "0.0", and so on.
                buffers[Path(name).parent.name] = buffer
        tree = pytrees.decode_tree(
            manifest["structure"],
            lambda path: buffers[".".join(path)],
            class_finder or ClassFinder(),
            to_device=to_device,
        )
        return Checkpoint(tree, manifest["metadata"])


def write_manifest(directory: Path, manifest: JsonObject) -> None:
    files.write_json(directory / MANIFEST_FILENAME, {"sha256": _hash_json(manifest)} | manifest)


def read_manifest(directory: Path) -> JsonObject:
    """Returns the verified manifest of the checkpoint in `directory`."""
    manifest = files.read_json(directory / MANIFEST_FILENAME)
    stored_digest = manifest.pop("sha256")
    check_checksum(MANIFEST_FILENAME, _hash_json(manifest), stored_digest)
    return manifest


@contextlib.contextmanager
def report_damage(directory: Path) -> Iterator[None]:
    """Converts the errors that a damaged checkpoint causes in the block into a `ListrecError`."""
    try:
        yield
    except ListrecError:
        raise
    except (KeyError, IndexError) as error:
        raise ListrecError(f"the checkpoint {directory} is damaged: it has no entry {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ListrecError(f"the checkpoint {directory} is damaged: {error}") from error


def compute_checksum(path: Path) -> int:
    """Returns the CRC-32 of the file at `path`."""
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_READ_SIZE):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def check_checksum(filename: str, actual: int | str, expected: int | str) -> None:
    if actual != expected:
        raise ValueError(f"the checksum of {filename} is {actual}, but {expected} was stored")


def _hash_json(content: JsonObject) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _save_arrays(directory: Path, arrays: dict[pytrees.KeyPath, np.ndarray]) -> None:
    import orbax.checkpoint as ocp
    from flax.traverse_util import unflatten_dict

    # Only the leader saves. By default, Orbax would wait for the other hosts.
    process_index = distributed.get_process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    # Saving blocks, so Orbax need not copy the arrays to protect them from changes.
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        (jax.Array, ocp.type_handlers.ArrayHandler(array_metadata_store=None)),  # Orbax warns without one.
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_compression=False,
        multiprocessing_options=options,
        type_handler_registry=registry,
    )
    logging.getLogger("absl").addFilter(_filter_ocdbt_warning)
    ocp.Checkpointer(handler, multiprocessing_options=options).save(directory, unflatten_dict(arrays))


def _filter_ocdbt_warning(record: logging.LogRecord) -> bool:
    """Drops the warning that Orbax logs on every save without OCDBT."""
    return "Skipping merge of OCDBT" not in str(record.msg)
