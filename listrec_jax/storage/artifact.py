"""The content of a finished run's checkpoint."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from listrec_jax._internal import csr
from listrec_jax.data.dataset import Catalog, Vocabulary
from listrec_jax.data.export_times import ExportTimes
from listrec_jax.data.interactions import Feedback
from listrec_jax.data.profiles import Profiles
from listrec_jax.data.sequences import continue_order
from listrec_jax.data.splits import describe_catalog
from listrec_jax.data.tasks import Task, find_task
from listrec_jax.data.text import Corpus
from listrec_jax.storage.checkpoints import Checkpoint
from listrec_jax.storage.files import JsonObject
from listrec_jax.types import PyTree

VOCABULARY_NAMES = ("users", "lists", "items")
_FEEDBACK_FIELDS = (
    "item_positions",
    "consumed",
    "follows",
    "popularity",
    "follow_values",
    "follow_context",
    "item_order",
    "list_order",
)
_PAIR_FIELDS = ("unseen_items", "unseen_lists", "disliked_lists", "unseen_item_order", "unseen_list_order")
_RESTRICTION_FIELDS = ("owners", "recommendable", "is_private_user", "is_private_item", "query_owners")


@dataclasses.dataclass(frozen=True, eq=False)
class ModelArtifact:
    """Everything that serving needs."""

    settings: JsonObject  # The `model` section of the config.
    state: PyTree  # Without optimizer state.
    data: Feedback  # The training data.
    unseen_items: csr_array  # [users, items] held-out pairs, if the model was not refitted on them.
    unseen_lists: csr_array  # [users, lists] likewise.
    catalog: Catalog
    metrics: JsonObject
    # [users, lists] rated below `data.min_rating`, and hidden from results. The default is no pairs.
    disliked_lists: csr_array = dataclasses.field(default_factory=lambda: csr.make_empty(0, 0))
    export: ExportTimes = dataclasses.field(default_factory=ExportTimes)  # Stored in run.json.
    unseen_item_order: csr_array | None = None  # The entries of `unseen_items` as an ordered matrix.
    unseen_list_order: csr_array | None = None

    def __post_init__(self) -> None:
        if not self.disliked_lists.nnz:
            object.__setattr__(self, "disliked_lists", csr.make_empty(*self.unseen_lists.shape))

    @functools.cached_property
    def item_order(self) -> csr_array | None:
        """[users, items] what is known of the order of each user's items, held-out ones included."""
        return continue_order(self.data.item_order, self.unseen_item_order)

    @functools.cached_property
    def list_order(self) -> csr_array | None:
        return continue_order(self.data.list_order, self.unseen_list_order)

    def to_checkpoint(self) -> Checkpoint:
        catalog: dict[str, PyTree] = {
            name: _encode_vocabulary(getattr(self.catalog, name)) for name in VOCABULARY_NAMES
        }
        if self.catalog.descriptions is not None:
            catalog["descriptions"] = encode_strings(self.catalog.descriptions)
        if self.catalog.attributes:
            # The names are users' text, and so are not keys of the tree.
            catalog["attribute_names"] = encode_strings(pa.array(self.catalog.attributes, pa.large_string()))
            catalog["attributes"] = encode_strings(pa.concat_arrays(self.catalog.attributes.values()))
        if self.catalog.profiles:
            catalog["profiles"] = vars(self.catalog.profiles)
        if self.catalog.query_owner_ids is not None:
            catalog["query_owner_ids"] = _encode_vocabulary(self.catalog.query_owner_ids)
        tree = {
            "params": self.state,
            "data": {name: getattr(self.data, name) for name in _FEEDBACK_FIELDS},
            **{name: getattr(self, name) for name in _PAIR_FIELDS},
            "catalog": catalog | {name: getattr(self.catalog, name) for name in _RESTRICTION_FIELDS},
        }
        task = self.catalog.task
        return Checkpoint(
            tree, {"model": self.settings, "task": task.name, "target": task.target, "metrics": self.metrics}
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "ModelArtifact":
        tree = checkpoint.tree
        catalog = _decode_catalog(
            tree["catalog"], find_task(checkpoint.metadata["task"], checkpoint.metadata.get("target"))
        )
        return cls(
            settings=checkpoint.metadata["model"],
            state=tree["params"],
            data=Feedback(
                **tree["data"], corpus=Corpus.make_empty(len(catalog.items)), **describe_catalog(catalog)
            ),
            **{name: tree[name] for name in _PAIR_FIELDS},
            catalog=catalog,
            metrics=checkpoint.metadata["metrics"],
        )


def _decode_catalog(tree: dict[str, PyTree], task: Task) -> Catalog:
    users, lists, items = (_decode_vocabulary(tree[name]) for name in VOCABULARY_NAMES)
    descriptions = decode_strings(**tree["descriptions"]) if "descriptions" in tree else None
    attributes = {}
    if "attributes" in tree:
        values = decode_strings(**tree["attributes"])
        for column, name in enumerate(decode_strings(**tree["attribute_names"]).to_pylist()):
            attributes[name] = values.slice(column * len(lists), len(lists))
    restrictions = {name: tree[name] for name in _RESTRICTION_FIELDS if name in tree}
    return Catalog(
        users,
        lists,
        items,
        descriptions=descriptions,
        attributes=attributes,
        task=task,
        profiles=Profiles(**tree.get("profiles", {})),
        query_owner_ids=_decode_vocabulary(tree["query_owner_ids"]) if "query_owner_ids" in tree else None,
        **restrictions,
    )


def _encode_vocabulary(vocabulary: Vocabulary) -> dict[str, PyTree]:
    aliases = {"aliases": vocabulary.aliases} if vocabulary.aliases else {}
    return {"ids": encode_strings(vocabulary.ids), "titles": encode_strings(vocabulary.titles), **aliases}


def _decode_vocabulary(arrays: dict[str, PyTree]) -> Vocabulary:
    return Vocabulary(
        decode_strings(**arrays["ids"]), decode_strings(**arrays["titles"]), arrays.get("aliases")
    )


def encode_strings(strings: pa.Array) -> dict[str, np.ndarray]:
    """Returns the concatenated UTF-8 bytes and the offset of each string. Orbax saves no string arrays."""
    _, offset_buffer, utf8_buffer = pa.concat_arrays([strings]).buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1)
    return {"offsets": offsets, "utf8": np.frombuffer(utf8_buffer, np.uint8, offsets[-1])}


def decode_strings(offsets: np.ndarray, utf8: np.ndarray) -> pa.Array:
    strings = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(utf8))
    strings.validate(full=True)
    return strings
