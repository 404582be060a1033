"""Reads format 1 checkpoints, and returns them in the current layout.

Format 1 stored groups of arrays under numbered keys, such as `0_0`, in an OCDBT store. A model's state was a
flat dict, which a built-in model converts in `convert_format_1_state`.
"""

import collections
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from listrec_jax._internal import csr, forking
from listrec_jax.data.ids import normalize_id, normalize_id_array
from listrec_jax.models import registry
from listrec_jax.storage import checkpoints, files, pytrees
from listrec_jax.storage.artifact import VOCABULARY_NAMES, decode_strings
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.storage.migrations import ocdbt_reader
from listrec_jax.types import PyTree

type _Groups = dict[str, dict[str, PyTree]]

# How format 1 stored ids that were floats: Arrow wrote 2.0000000001e+10, and pandas wrote 7.0.
_EXPONENT_FLOAT = r"^-?\d(\.\d+)?e\+1[0-4]$"
_WHOLE_FLOAT = r"^-?(0|[1-9]\d{0,14})\.0$"


def is_format_1(manifest: JsonObject) -> bool:
    return "layout" in manifest


def load_final_checkpoint(directory: Path, manifest: JsonObject) -> Checkpoint:
    """Returns the checkpoint of a finished run."""
    groups, metadata = _read_groups(directory, manifest), manifest["notes"]
    data = groups["data"]
    data["item_positions"] = data.pop("places")
    vocabularies = {
        name: {
            "ids": groups[f"{name} ids"],
            "titles": groups[f"{name} titles"],
            "aliases": find_id_aliases(decode_strings(**groups[f"{name} ids"])),
        }
        for name in VOCABULARY_NAMES
    }
    tree = {
        "params": _convert_state(metadata["model"]["name"], groups.get("state", {})),
        "data": data,
        "unseen_items": groups["unseen"]["items"],
        "unseen_lists": groups["unseen"]["lists"],
        "disliked_lists": csr.make_empty(*data["follows"].shape),
        "catalog": groups["catalog"] | vocabularies,
    }
    return Checkpoint(tree, metadata)


def load_round_checkpoint(directory: Path, manifest: JsonObject, model_name: str) -> Checkpoint:
    """Returns the checkpoint of an unfinished run of the model `model_name`."""
    groups, notes = _read_groups(directory, manifest), manifest["notes"]
    tree = {"state": _convert_state(model_name, groups.get("state", {}))}
    if "best" in groups:
        tree["best_state"] = _convert_state(model_name, groups["best"])
    metadata = {name: notes[name] for name in ("best_round", "curve", "seconds", "metrics")}
    return Checkpoint(tree, metadata | {"round": notes["rounds"]})


def find_id_aliases(ids: pa.Array) -> dict[str | None, int]:
    """Returns the indices of the `ids` that are not normalized, by their normalized form."""
    normalized_ids = normalize_id_array(ids)
    is_changed = pc.not_equal(normalized_ids, ids).fill_null(False)
    index = {normalized_ids[row].as_py(): row for row in pc.indices_nonzero(is_changed).to_pylist()}
    is_float = pc.match_substring_regex(ids, _EXPONENT_FLOAT)
    # "7.0" and "7" are distinct ids, unless every id is written as a float.
    can_be_float = pc.or_(is_float, pc.match_substring_regex(ids, _WHOLE_FLOAT))
    for row in pc.indices_nonzero(is_float if can_be_float.false_count else can_be_float).to_pylist():
        index[normalize_id(float(ids[row].as_py()))] = row
    return index


def _convert_state(model_name: str, state: dict[str, PyTree]) -> PyTree:
    return getattr(registry.get_model_class(model_name), "convert_format_1_state", dict)(state)


def _read_groups(directory: Path, manifest: JsonObject) -> _Groups:
    for name, checksum in manifest["checksums"].items():
        checkpoints.check_checksum(name, checkpoints.compute_checksum(directory / name), checksum)
    arrays = _read_arrays(directory / checkpoints.ARRAYS_DIRECTORY) if manifest["checksums"] else {}
    groups: _Groups = collections.defaultdict(dict)
    for entry in manifest["layout"]:
        keys_and_dtypes = zip(entry["keys"], entry["types"], strict=True)
        fields = [arrays.pop(key, np.zeros(0, dtype)) for key, dtype in keys_and_dtypes]  # Empty if absent.
        is_dense = len(fields) == 1
        value = (
            fields[0].reshape(entry["shape"])
            if is_dense
            else pytrees.build_checked_csr(fields, entry["shape"])
        )
        groups[entry["group"]][entry["name"]] = value
    if arrays:
        raise ValueError(f"{checkpoints.MANIFEST_FILENAME} does not list the array {min(arrays)}")
    return dict(groups)


def _read_arrays(directory: Path) -> dict[str, np.ndarray]:
    entries = files.read_json(directory / "_METADATA")["tree_metadata"].values()
    keys = [entry["key_metadata"][0]["key"] for entry in entries]
    if not forking.is_usable(forking.TENSORSTORE):
        return ocdbt_reader.read_arrays_in_subprocess(str(directory.absolute()), keys)
    return ocdbt_reader.read_arrays(str(directory.absolute()), keys)
