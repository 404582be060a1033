"""Caches a function of an object that is not hashable, such as a pytree of arrays."""

from collections.abc import Callable


def cache_last_result[Argument, Result](
    function: Callable[[Argument], Result],
) -> Callable[[Argument], Result]:
    """Returns `function`, which repeats its last result while it is called with the very same object."""
    last_call: list[tuple[Argument, Result]] = []

    def get_result(argument: Argument) -> Result:
        for last_argument, result in last_call:
            if last_argument is argument:
                return result
        result = function(argument)
        last_call[:] = [(argument, result)]
        return result

    return get_result
