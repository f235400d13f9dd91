"""Algorithms by name, each with a function that imports its class when it is wanted.

This is one of two ways to name an algorithm. The other is `@register_algorithm` in its own file.
"""

from collections.abc import Callable


def _custom_random_agent() -> type:
    from algorithms.examples.custom_random_agent import CustomRandomAgent

    return CustomRandomAgent


CUSTOM_ALGORITHMS: dict[str, Callable[[], type]] = {
    "custom/CustomRandomAgent": _custom_random_agent,
}
