"""Finding the networks, optimisers and other parts that an algorithm holds."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

PartT = TypeVar("PartT")
_CONTAINERS = (list, tuple, dict, deque)
_LONG = 64


def named_parts(attributes: Mapping[Any, Any], kind: type[PartT]) -> Iterator[tuple[str, PartT]]:
    """Yield each `kind` among the attributes or in their lists and dicts, as `optimizers.0`."""
    for name, value in attributes.items():
        if isinstance(value, kind):
            yield str(name), value
        if isinstance(value, _CONTAINERS) and not _is_bulk_data(value):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            for key, part in named_parts(items, kind):
                yield f"{name}.{key}", part


def _is_bulk_data(container: Any) -> bool:
    """Judge a long container by its first item, since searching a buffer would slow each update."""
    if len(container) <= _LONG:
        return False
    first = next(iter(container.values() if isinstance(container, dict) else container))
    return not any(hasattr(part, "load_state_dict") for _, part in named_parts({0: first}, object))
