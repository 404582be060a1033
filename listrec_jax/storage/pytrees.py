"""Splits a pytree into a JSON description of its structure and a flat set of named arrays, and joins them.

Decoding builds dataclasses and named tuples without calling their constructors. A field that a stored run
lacks gets its default. After any other change, the class method `from_earlier_fields` converts them.
"""

import collections
import dataclasses
import enum
import re
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from listrec_jax._internal import parallel
from listrec_jax.errors import ListrecError
from listrec_jax.storage.class_lookup import ClassFinder
from listrec_jax.storage.files import JsonObject
from listrec_jax.types import PyTree

type KeyPath = tuple[str, ...]

_CSR_FIELDS = ("data", "indices", "indptr")
_SEQUENCE_TYPES: dict[str, type] = {"list": list, "tuple": tuple}
_NUMBER_TYPES: dict[str, type] = {"float": float, "complex": complex}
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (list, dict, int, float)}
_MAX_KEY_LENGTH = 48  # Orbax joins the keys of a path into one file name.


def encode_tree(tree: PyTree) -> tuple[JsonObject, dict[KeyPath, np.ndarray]]:
    """Returns the structure of `tree` and its non-empty arrays, which are the only ones that Orbax saves."""
    encoder = _Encoder()
    return encoder.encode_node(tree, ()), encoder.arrays


def decode_tree(
    structure: JsonObject,
    read_buffer: Callable[[KeyPath], np.ndarray],
    class_finder: ClassFinder,
    *,
    to_device: bool,
) -> PyTree:
    """Inverts `encode_tree`.

    Args:
        read_buffer: returns the bytes of an array, in C order, as a uint8 vector.
        to_device: whether a leaf that was a JAX array becomes one again, instead of a NumPy array.
    """
    return _Decoder(read_buffer, class_finder, to_device).decode_node(structure)


def build_checked_csr(fields: Iterable[np.ndarray], shape: Iterable[int]) -> csr_array:
    """Returns the CSR array with the stored (data, indices, indptr). Invalid indices raise `ValueError`."""
    matrix = csr_array(tuple(fields), shape=tuple(shape))
    matrix.check_format()  # SciPy's kernels do not check bounds.
    return matrix


def _get_field_names(container_class: type) -> list[str] | None:
    """Returns the field names of a dataclass or named tuple, and None for any other class."""
    if dataclasses.is_dataclass(container_class):
        return [field.name for field in dataclasses.fields(container_class)]
    if issubclass(container_class, tuple) and hasattr(container_class, "_fields"):
        return list(container_class._fields)
    return None


def _get_defaults(container_class: type) -> dict[str, PyTree]:
    if not dataclasses.is_dataclass(container_class):
        return getattr(container_class, "_field_defaults", {})
    fields = dataclasses.fields(container_class)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def _is_numpy_scalar_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)


def _make_unique_keys(names: Iterable[object]) -> list[str]:
    """Returns a key for each name. The keys are distinct file names, also where case is ignored."""
    keys: dict[str, str] = {}
    for name in names:
        key = re.sub(r"[^A-Za-z0-9_-]", "_", str(name))[:_MAX_KEY_LENGTH] or "_"
        while key.lower() in keys:
            key += f"_{len(keys)}"
        keys[key.lower()] = key
    return list(keys.values())


@dataclasses.dataclass
class _Encoder:
    arrays: dict[KeyPath, np.ndarray] = dataclasses.field(default_factory=dict)

    def encode_node(self, node: PyTree, path: KeyPath) -> JsonObject:
        node_type = type(node)
        if node is None or node_type in (bool, int, str):
            return {"type": "literal", "value": node}
        if node_type in _NUMBER_TYPES.values():
            return {"type": node_type.__name__, "value": repr(node)}  # JSON has no infinity.
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            key_data = self.encode_node(jax.random.key_data(node), path)
            return {"type": "random_key", "impl": str(jax.random.key_impl(node)), "data": key_data}
        if isinstance(node, np.ndarray | np.generic | jax.Array):
            node_kind = "scalar" if isinstance(node, np.generic) else "array"
            node_kind = "device_array" if isinstance(node, jax.Array) else node_kind
            return {"type": node_kind} | self.encode_array(np.asarray(parallel.copy_to_host(node)), path)
        if isinstance(node, csr_array):
            fields = self.encode_children(_CSR_FIELDS, [getattr(node, name) for name in _CSR_FIELDS], path)
            return {"type": "csr", "shape": [int(size) for size in node.shape], "children": fields}
        if isinstance(node, np.dtype | type(jnp.float32)) or _is_numpy_scalar_type(node):
            return {"type": "dtype", "value": np.dtype(node).name}
        if node_type in _SEQUENCE_TYPES.values():
            children = self.encode_children(range(len(node)), node, path)
            return {"type": node_type.__name__, "children": children}
        if node_type in (dict, collections.OrderedDict, collections.defaultdict):
            return self.encode_mapping(node, path)
        return {"module": node_type.__module__, "class": node_type.__name__} | self.encode_object(node, path)

    def encode_children(
        self, names: Iterable[object], children: Iterable[PyTree], path: KeyPath
    ) -> list[JsonObject]:
        keys = _make_unique_keys(names)
        return [self.encode_node(child, (*path, key)) for key, child in zip(keys, children, strict=True)]

    def encode_array(self, array: np.ndarray, path: KeyPath) -> JsonObject:
        if array.dtype.hasobject or array.dtype.names:
            raise ListrecError(f"{'.'.join(path)} cannot be stored: its dtype is {array.dtype}")
        is_numeric = array.dtype.kind not in "SUMm"
        if array.size:
            self.arrays[path] = array if is_numeric else np.frombuffer(array.tobytes(), np.uint8)
        dtype = array.dtype.name if is_numeric else array.dtype.str
        return {"path": list(path), "shape": list(array.shape), "dtype": dtype}

    def encode_mapping(self, node: Mapping[object, PyTree], path: KeyPath) -> JsonObject:
        description: JsonObject = {
            "type": type(node).__name__,
            "keys": [self.encode_static(key, path) for key in node],
            "children": self.encode_children(node, node.values(), path),
        }
        if factory := getattr(node, "default_factory", None):
            if factory not in _DEFAULT_FACTORIES.values():
                raise ListrecError(f"{'.'.join(path)} cannot be stored: its default_factory is {factory!r}")
            description["default_factory"] = factory.__name__
        return description

    def encode_static(self, value: object, path: KeyPath) -> JsonObject:
        """Encodes a dict key or the auxiliary data of a node. Its arrays go beside the children."""
        return self.encode_node(value, (*path, f"static~{len(self.arrays)}"))

    def encode_object(self, node: PyTree, path: KeyPath) -> JsonObject:
        if isinstance(node, enum.Enum):
            return {"type": "enum", "value": node.name}
        if (names := _get_field_names(type(node))) is not None:
            children = self.encode_children(names, [getattr(node, name) for name in names], path)
            return {"type": "record", "fields": names, "children": children}
        if not jax.tree_util.is_tree_node(type(node)):
            raise ListrecError(
                f"{'.'.join(path)} cannot be stored: a {type(node).__name__} is not an array, a SciPy "
                "csr_array, a number, a string or a pytree node. Keep it in the model, not in the state"
            )
        keyed_children, static_data = jax.tree_util.flatten_one_level_with_keys(node)
        entries = list(keyed_children)
        names = [jax.tree_util.keystr((key,), simple=True) for key, _ in entries]
        return {
            "type": "custom",
            "static": self.encode_static(static_data, path),
            "children": self.encode_children(names, [child for _, child in entries], path),
        }


@dataclasses.dataclass(frozen=True)
class _Decoder:
    read_buffer: Callable[[KeyPath], np.ndarray]
    class_finder: ClassFinder
    to_device: bool

    def decode_node(self, node: JsonObject) -> PyTree:
        children = [self.decode_node(child) for child in node.get("children", ())]
        match node["type"]:
            case "literal":
                return node["value"]
            case "float" | "complex":
                return _NUMBER_TYPES[node["type"]](node["value"])
            case "dtype":
                return np.dtype(node["value"])
            case "array":
                return self.decode_array(node)
            case "device_array":
                return jax.device_put(self.decode_array(node)) if self.to_device else self.decode_array(node)
            case "scalar":
                return self.decode_array(node)[()]
            case "random_key":
                return jax.random.wrap_key_data(self.decode_node(node["data"]), impl=node["impl"])
            case "csr":
                return build_checked_csr(children, node["shape"])
            case "list" | "tuple":
                return _SEQUENCE_TYPES[node["type"]](children)
            case "dict" | "OrderedDict" | "defaultdict":
                return self.decode_mapping(node, children)
            case "enum":
                return self.find_class(node, lambda match: issubclass(match, enum.Enum))[node["value"]]
            case "record":
                return self.decode_record(node, dict(zip(node["fields"], children, strict=True)))
            case "custom":
                return self.decode_custom_node(node, children)
        raise ValueError(f"unknown node type {node['type']!r}")

    def find_class(self, node: JsonObject, is_compatible: Callable[[type], bool]) -> PyTree:
        return self.class_finder.find_class(node["module"], node["class"], is_compatible)

    def decode_array(self, node: JsonObject) -> np.ndarray:
        if 0 in node["shape"]:
            return np.zeros(node["shape"], node["dtype"])
        return self.read_buffer(tuple(node["path"])).view(node["dtype"]).reshape(node["shape"])

    def decode_mapping(self, node: JsonObject, children: list[PyTree]) -> PyTree:
        entries = dict(zip(map(self.decode_node, node["keys"]), children, strict=True))
        if node["type"] == "defaultdict":
            return collections.defaultdict(_DEFAULT_FACTORIES.get(node.get("default_factory", "")), entries)
        return collections.OrderedDict(entries) if node["type"] == "OrderedDict" else entries

    def decode_record(self, node: JsonObject, fields: dict[str, PyTree]) -> PyTree:
        def has_stored_fields(match: type) -> bool:
            names = _get_field_names(match)
            return names is not None and set(names) == fields.keys() | _get_defaults(match)

        record_class = self.find_class(
            node, lambda match: has_stored_fields(match) or hasattr(match, "from_earlier_fields")
        )
        if not has_stored_fields(record_class):
            return record_class.from_earlier_fields(**fields)
        fields = _get_defaults(record_class) | fields
        if issubclass(record_class, tuple):
            return tuple.__new__(record_class, [fields[name] for name in record_class._fields])
        record = object.__new__(record_class)
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record

    def decode_custom_node(self, node: JsonObject, children: list[PyTree]) -> PyTree:
        node_data = self.find_class(node, jax.tree_util.is_tree_node), self.decode_node(node["static"])
        definition = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry, node_data, [jax.tree.structure(0)] * len(children)
        )
        return definition.unflatten(children)
