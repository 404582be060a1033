"""Evaluates a traced JAX function in NumPy.

Serving needs the gradient of a model's loss, but must not compile, and a jitted call hangs in a forked
process. Tracing does neither, so JAX differentiates the loss and NumPy runs the resulting operations.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from listrec_jax._internal.parallel import is_forked_process
from listrec_jax.errors import UnsupportedError
from listrec_jax.types import PyTree

type Operation = Callable[..., Any]

_UFUNC_NAMES = (
    "abs", "ceil", "cos", "exp", "exp2", "expm1", "floor", "log", "log1p", "sign", "sin", "sqrt", "square",
    "tanh",
)  # fmt: skip
_ELEMENTWISE: dict[str, Operation] = {name: getattr(np, name) for name in _UFUNC_NAMES} | {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide,
    "neg": np.negative, "pow": np.power, "max": np.maximum, "min": np.minimum, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert,
    "copy": np.asarray, "stop_gradient": np.asarray, "one_minus_square": lambda x: 1 - x * x,
    "rsqrt": lambda x: 1 / np.sqrt(x), "logistic": lambda x: 1 / (1 + np.exp(np.minimum(-x, 88))),
    "clamp": lambda low, x, high: np.clip(x, low, high),
}  # fmt: skip
_REDUCTIONS = {"reduce_sum": np.add, "reduce_max": np.maximum, "reduce_min": np.minimum}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


def _make_dot_product(equation: core.JaxprEqn) -> Operation:
    """Returns `dot_general` as one `matmul` of [batch, rows, inner] by [batch, inner, columns]."""
    (left_inner, right_inner), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left_shape, right_shape, output_shape = map(_get_shape, (*equation.invars, *equation.outvars))
    left_outer = [axis for axis in range(len(left_shape)) if axis not in (*left_batch, *left_inner)]
    right_outer = [axis for axis in range(len(right_shape)) if axis not in (*right_batch, *right_inner)]
    left_axes = (*left_batch, *left_outer, *left_inner)
    right_axes = (*right_batch, *right_inner, *right_outer)
    batch_size = np.prod([left_shape[axis] for axis in left_batch], dtype=int)
    inner_size = np.prod([left_shape[axis] for axis in left_inner], dtype=int)
    multiply = np.multiply if inner_size == 1 else np.matmul
    return lambda left, right: multiply(
        left.transpose(left_axes).reshape(batch_size, -1, inner_size),
        right.transpose(right_axes).reshape(batch_size, inner_size, -1),
    ).reshape(output_shape)


def _make_broadcast(equation: core.JaxprEqn) -> Operation:
    output_shape = equation.params["shape"]
    sizes = dict(zip(equation.params["broadcast_dimensions"], _get_shape(equation.invars[0]), strict=True))
    aligned_shape = tuple(sizes.get(axis, 1) for axis in range(len(output_shape)))
    if aligned_shape == output_shape:
        return operator.methodcaller("reshape", output_shape)
    return lambda array: np.full(output_shape, array.reshape(aligned_shape))


def _make_operation(equation: core.JaxprEqn) -> Operation:
    """Returns the NumPy form of one equation or, for an uncommon primitive, JAX's own."""
    name, params = equation.primitive.name, equation.params
    output: Any = equation.outvars[0].aval
    if name in _ELEMENTWISE and not (name == "div" and np.issubdtype(output.dtype, np.integer)):
        return _ELEMENTWISE[name]
    if name in _REDUCTIONS:
        return functools.partial(_REDUCTIONS[name].reduce, axis=tuple(params["axes"]))
    match name:
        case "dot_general":
            return _make_dot_product(equation)
        case "broadcast_in_dim":
            return _make_broadcast(equation)
        case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
            return operator.methodcaller("reshape", output.shape)
        case "transpose":
            return operator.methodcaller("transpose", params["permutation"])
        case "convert_element_type":
            return functools.partial(np.asarray, dtype=output.dtype)
        case "integer_pow":
            return lambda array: array ** params["y"]
        case "select_n":
            return lambda index, *cases: np.choose(index, cases)
        case "concatenate":
            return lambda *arrays: np.concatenate(arrays, params["dimension"])
        case "stack":
            return lambda *arrays: np.stack(arrays, params["axis"])
        case "unstack":
            return functools.partial(np.unstack, axis=params["axis"])
        case "split":
            return lambda array: np.split(array, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "slice":
            strides = params["strides"] or [1] * len(output.shape)
            return operator.itemgetter(
                tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
            )
        case "pad" if all(min(low, high) >= 0 and not gap for low, high, gap in params["padding_config"]):
            widths = [(low, high) for low, high, _ in params["padding_config"]]
            return lambda array, value: np.pad(array, widths, constant_values=value)

    def run_in_jax(*arrays: np.ndarray) -> PyTree:
        if is_forked_process():
            raise UnsupportedError(
                f"the model uses the JAX primitive `{name}`, which cannot run in a forked process; start the "
                "workers with the spawn method, or load the run after the fork"
            )
        return jax.device_get(equation.primitive.bind(*arrays, **params))

    return run_in_jax


def _get_shape(variable: Any) -> tuple[int, ...]:
    return variable.aval.shape


@dataclasses.dataclass(frozen=True)
class _Instruction:
    operation: Operation
    input_slots: list[int]
    output_slots: list[int]
    has_multiple_results: bool


class NumpyFunction:
    """A JAX function, traced for the shapes of `example_arguments`, that runs on NumPy arrays."""

    def __init__(self, function: Callable[..., PyTree], *example_arguments: PyTree) -> None:
        closed_jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*example_arguments)
        self._output_structure = jax.tree.structure(output_shapes)
        self._input_count = len(closed_jaxpr.in_avals)
        self._initial_values: list[Any] = [None] * self._input_count
        self._instructions: list[_Instruction] = []
        self._output_slots = self._inline_jaxpr(closed_jaxpr, range(self._input_count))
        self._remove_unused_instructions()

    def __call__(self, *arguments: PyTree) -> PyTree:
        values = [*jax.tree.leaves(arguments), *self._initial_values[self._input_count :]]
        with np.errstate(all="ignore"):  # As in JAX, a branch that `where` discards may overflow.
            for instruction in self._instructions:
                result = instruction.operation(*map(values.__getitem__, instruction.input_slots))
                if instruction.has_multiple_results:
                    for slot, array in zip(instruction.output_slots, result, strict=True):
                        values[slot] = array
                else:
                    values[instruction.output_slots[0]] = result
        return jax.tree.unflatten(self._output_structure, [values[slot] for slot in self._output_slots])

    def _allocate_slot(self, constant: np.ndarray | None = None) -> int:
        self._initial_values.append(constant)
        return len(self._initial_values) - 1

    def _inline_jaxpr(self, closed_jaxpr: core.ClosedJaxpr, input_slots: Sequence[int]) -> list[int]:
        """Appends the instructions of `closed_jaxpr`, and returns the slots of its outputs."""
        jaxpr = closed_jaxpr.jaxpr
        slots = dict(zip(jaxpr.invars, input_slots, strict=True))
        for variable, constant in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            slots[variable] = self._allocate_slot(np.asarray(constant))

        def get_slot(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self._allocate_slot(np.asarray(atom.val, atom.aval.dtype)) if is_literal else slots[atom]

        for equation in jaxpr.eqns:
            inputs = [get_slot(atom) for atom in equation.invars]
            if equation.primitive.name in _CALLS:
                outputs = self._inline_jaxpr(
                    equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs
                )
            else:
                outputs = [self._allocate_slot() for _ in equation.outvars]
                self._instructions.append(
                    _Instruction(
                        _make_operation(equation), inputs, outputs, equation.primitive.multiple_results
                    )
                )
            slots |= zip(equation.outvars, outputs, strict=True)
        return [get_slot(atom) for atom in jaxpr.outvars]

    def _remove_unused_instructions(self) -> None:
        live_slots, used = set(self._output_slots), []
        for instruction in reversed(self._instructions):
            if live_slots.intersection(instruction.output_slots):
                live_slots.update(instruction.input_slots)
                used.append(instruction)
        self._instructions = used[::-1]


def trace_to_numpy(function: Callable[..., PyTree], *arguments: PyTree) -> NumpyFunction:
    """Returns `function` in NumPy for arguments shaped like `arguments`, traced once for each such shape."""
    leaves, structure = jax.tree.flatten(arguments)
    return _trace_function(function, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))


@functools.lru_cache(maxsize=256)
def _trace_function(
    function: Callable[..., PyTree], structure: Any, array_types: tuple[tuple[tuple[int, ...], np.dtype], ...]
) -> NumpyFunction:
    examples = structure.unflatten(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in array_types)
    return NumpyFunction(function, *examples)
