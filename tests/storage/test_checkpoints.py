"""Any pytree round-trips through a checkpoint, and plain Orbax restores its arrays."""

import collections
import dataclasses
import enum
import runpy
import sys

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from scipy.sparse import csr_array

from listrec_jax import ListrecError
from listrec_jax.storage import checkpoints
from listrec_jax.storage.checkpoints import Checkpoint, load_checkpoint, save_checkpoint
from listrec_jax.storage.class_lookup import ClassFinder


class Pooling(enum.Enum):
    MEAN = 1


@flax.struct.dataclass
class Params:
    user_embeddings: jax.Array
    shape: tuple = flax.struct.field(pytree_node=False)
    pooling: Pooling = flax.struct.field(pytree_node=False, default=Pooling.MEAN)


@chex.dataclass
class ChexParams:
    bias: jax.Array


@jax.tree_util.register_pytree_node_class
class CustomNode:
    def __init__(self, value, label):
        self.value, self.label = value, label

    def tree_flatten(self):
        return (self.value,), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


def round_trip(tree, directory):
    save_checkpoint(directory, Checkpoint({"params": tree}, {}))
    return load_checkpoint(directory).tree["params"]


def test_containers_and_leaves_keep_their_types(tmp_path):
    params = Params(jnp.arange(6.0).reshape(2, 3), (2, "rows"))
    tree = {
        "params": params,
        "optimizer": optax.chain(optax.clip(1), optax.adamw(optax.linear_schedule(1, 0, 5))).init(params),
        "containers": [(), [], {}, None, (1, [2.5, True, float("inf"), 1j]), "text"],
        "mappings": [
            {1: np.ones(1), 2: np.zeros(2)},
            {"W": np.ones(1), "w": np.zeros(1), "a.b": np.ones(2), "a/b": np.ones(3), "": np.ones(4)},
            {("a", 1): np.ones(1)},
            collections.OrderedDict(b=np.ones(1), a=np.zeros(1)),
            collections.defaultdict(list, a=np.ones(1)),
            flax.core.freeze({"dense": {"kernel": np.ones((2, 2))}}),
        ],
        "nodes": [ChexParams(bias=np.ones(2)), CustomNode(np.ones(3), "label")],
        "arrays": [
            np.array(3, np.int64),
            np.float32(2),
            np.zeros((0, 4), np.int16),
            np.zeros(3, bool),
            np.asfortranarray(np.arange(6.0).reshape(2, 3)),
            np.arange(10)[::2],
            jnp.ones(2, jnp.bfloat16),
            np.array(["a", "é"]),
        ],
    }
    restored = round_trip(tree, tmp_path / "checkpoint")
    assert jax.tree.structure(restored) == jax.tree.structure(tree)
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(tree), strict=True):
        assert type(actual) is (np.ndarray if isinstance(expected, jax.Array) else type(expected))
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_sparse_arrays_random_keys_and_dtypes(tmp_path):
    matrix = csr_array(np.eye(3, 4, dtype=np.float32))
    tree = matrix, csr_array((2, 5), dtype=np.int8), jax.random.key(3), jnp.float32
    restored_matrix, empty_matrix, key, dtype = round_trip(tree, tmp_path / "checkpoint")
    np.testing.assert_array_equal(restored_matrix.toarray(), matrix.toarray(), strict=True)
    assert (empty_matrix.shape, empty_matrix.dtype) == ((2, 5), np.int8)
    assert key == jax.random.key(3)
    assert dtype == jnp.float32


def test_saving_logs_no_warning(tmp_path, caplog):
    round_trip(np.ones(2), tmp_path / "checkpoint")
    assert not caplog.text


def test_plain_orbax_restores_named_arrays(tmp_path):
    round_trip(Params(np.arange(4.0), ()), tmp_path / "checkpoint")
    restored = ocp.StandardCheckpointer().restore(tmp_path / "checkpoint" / "arrays")
    assert restored["params"]["user_embeddings"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("leaf", [len, np.array([None]), {1, 2}])
def test_unsupported_leaf_is_named_in_the_error(tmp_path, leaf):
    with pytest.raises(ListrecError, match=r"params\.extra cannot be stored"):
        round_trip({"extra": leaf}, tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_changed_name_in_the_manifest_is_detected(tmp_path):
    round_trip({"table": np.ones(2)}, tmp_path / "checkpoint")
    manifest = tmp_path / "checkpoint" / checkpoints.MANIFEST_FILENAME
    manifest.write_text(manifest.read_text().replace('"value": "table"', '"value": "cable"'))
    with pytest.raises(ListrecError, match=r"damaged: the checksum of manifest\.json"):
        load_checkpoint(tmp_path / "checkpoint")


PLUGIN_SOURCE = """
import typing
class PluginState(typing.NamedTuple):
    table: object
class PluginModel:
    def init(self):
        return PluginState(1)
"""


def test_plugin_classes_resolve_to_those_of_the_model(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    first, second = (runpy.run_path(tmp_path / "plugin.py", run_name=name) for name in ("first", "second"))
    assert type(round_trip(first["PluginState"](1), tmp_path / "checkpoint")) is second["PluginState"]
    for namespace in (first, second):
        restored = load_checkpoint(tmp_path / "checkpoint", ClassFinder([namespace["PluginModel"]]))
        assert type(restored.tree["params"]) is namespace["PluginState"]


def test_loading_imports_no_module_and_calls_no_constructor(tmp_path, monkeypatch):
    calls = []
    record_class = dataclasses.make_dataclass(
        "StoredRecord",
        ["table"],
        namespace={"__post_init__": lambda _: calls.append(1)},
        module="stored_module",
    )
    assert round_trip(record_class(5), tmp_path / "checkpoint").table == 5
    assert calls == [1]

    (tmp_path / "stored_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    record_class.__name__ = "RenamedRecord"
    with pytest.raises(ListrecError, match=r"stored_module\.StoredRecord.*--plugin"):
        load_checkpoint(tmp_path / "checkpoint")
    assert "stored_module" not in sys.modules
