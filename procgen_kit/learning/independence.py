"""Whether a loss is a mean over independent samples, and so may be computed in micro-batches."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

from torch import nn

from procgen_kit.learning.parts import named_parts

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_MARK = "_independent_samples"


def independent_samples(function: FunctionT) -> FunctionT:
    """Mark a loss, or a method that a loss calls, as safe to call on any part of a minibatch.

    The mark promises that each result is one per sample or a mean over the samples, that no sample
    affects another, and that the function changes nothing. An override does not inherit it.
    """
    setattr(function, _MARK, function)  # A wrapper that copies this attribute is not marked.
    return function


def is_marked(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    return function is not None and getattr(function, _MARK, None) is function


def obstacle(module: nn.Module, loss: Callable[..., Any]) -> str | None:
    """Say why `loss` must see whole minibatches, as far as that shows without calling it."""
    owner = _owner(loss)
    parts = [part for _, part in named_parts(getattr(owner, "__dict__", {}), object)]
    if unmarked := _first_unmarked(loss, [owner, *filter(_has_marked_methods, parts)], set()):
        name = getattr(unmarked, "__qualname__", type(unmarked).__name__)
        return f"{name} is not marked with @independent_samples"
    if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()):
        return "the model has batch normalisation"
    for layer in nn.ModuleList([module, *(p for p in parts if isinstance(p, nn.Module))]).modules():
        if getattr(layer, "needs_whole_minibatch", False):
            return f"{type(layer).__name__} sets needs_whole_minibatch"
    return None


def _owner(loss: Callable[..., Any]) -> Any:
    """Return what `self` means in the body of `loss`, or None."""
    if inspect.isfunction(loss) and loss.__closure__ and is_marked(loss):
        return inspect.getclosurevars(loss).nonlocals.get("self")
    return getattr(loss, "__self__", None)


def _has_marked_methods(part: Any) -> bool:
    """Components do. Networks are left to the probe."""
    members = (member for base in type(part).__mro__ for member in vars(base).values())
    return not isinstance(part, nn.Module) and any(
        inspect.isfunction(member) and is_marked(member) for member in members
    )


def _first_unmarked(function: Any, owners: list[Any], seen: set[str]) -> Any:
    """Return `function` if it is unmarked, or else any unmarked method of `owners` that it reaches.

    It goes by the names in the code, so it also finds calls in branches that have not yet run.
    """
    if not is_marked(function):
        return function
    for name in _names(inspect.unwrap(function).__code__):
        if name in seen:
            continue
        seen.add(name)
        methods = [method for owner in owners for method in _definitions(owner, name)]
        if hasattr(dict, name) and not any(map(is_marked, methods)):
            continue  # `metrics.update` is no call of the algorithm's `update`.
        for method in methods:
            if unmarked := _first_unmarked(method, owners, seen):
                return unmarked
    return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _definitions(owner: Any, name: str) -> Iterator[Any]:
    """Yield each method called `name` that `owner` has, with those that `super()` would reach."""
    for holder in (owner, *type(owner).__mro__[:-1]):
        member = getattr(holder, "__dict__", {}).get(name)
        is_code = callable(member) or isinstance(member, classmethod)
        is_method = is_code and not isinstance(member, nn.Module | type)
        if is_method and not getattr(member, "__isabstractmethod__", False):
            yield getattr(member, "__func__", member)
