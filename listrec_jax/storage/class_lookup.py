"""Finds the container classes of a stored pytree among the classes that this process has defined."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence

from listrec_jax.errors import ListrecError


@dataclasses.dataclass(frozen=True)
class ClassFinder:
    """Looks up a class by name. It imports no module that a run names.

    The stored module is only a preference: a class can move, and a plugin file can run several times and
    under several module names, each time defining new classes.
    """

    model_classes: Sequence[type] = ()  # The classes that their methods can refer to take precedence.

    def find_class(self, module_name: str, class_name: str, is_compatible: Callable[[type], bool]) -> type:
        """Returns the class named `class_name` for which `is_compatible` is true."""
        if module_name.partition(".")[0] == "optax":
            importlib.import_module("optax")  # Models import it on their first training step.

        def select_matches(values: Iterable[object]) -> list[type]:
            classes = [value for value in values if isinstance(value, type)]
            return [match for match in classes if match.__name__ == class_name and is_compatible(match)]

        stored_namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        for namespace in [*self._model_namespaces, stored_namespace]:
            if matches := select_matches([namespace.get(class_name)]):
                return matches[0]
        if matches := select_matches(_list_defined_classes()):
            return matches[-1]
        raise ListrecError(
            f"the stored state has an instance of {module_name}.{class_name}, but no class of that name with "
            "the same fields is defined; import the file that defines it, or pass that file as --plugin"
        )

    @functools.cached_property
    def _model_namespaces(self) -> list[dict[str, object]]:
        """The globals of the model's methods. They outlive the temporary module of a plugin file."""
        bases = [base for model_class in self.model_classes for base in model_class.__mro__]
        attributes = [getattr(base, name, None) for base in bases for name in vars(base)]
        namespaces = [function.__globals__ for function in attributes if inspect.isfunction(function)]
        return list({id(namespace): namespace for namespace in namespaces}.values())


def _list_defined_classes() -> list[type]:
    """Returns every class. The subclasses of one base are in order of definition."""
    classes: list[type] = [object]
    visited = {id(object)}
    for base in classes:
        subclasses: list[type] = type.__subclasses__(base)
        subclasses = [subclass for subclass in subclasses if id(subclass) not in visited]
        visited.update(map(id, subclasses))
        classes += subclasses
    return classes
