"""One recorded episode, and whether it suits an env."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from procgen_kit.environments.spaces import space_tree
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, tree_map

_SLACK = 1e-3
"""An action may pass its bounds by this share of their distance."""


@dataclass(frozen=True)
class Trajectory:
    """One episode as arrays `[time, ...]`, in the env's own spaces."""

    observations: Tree
    """One more than there are steps."""
    actions: Tree
    rewards: NDArray[np.floating]
    terminated: bool
    """Otherwise its last step was a time-out."""

    def check(self, observed: Space[Any], action_space: Space[Any], is_bounded: bool) -> None:
        steps = len(self.rewards)
        if self.rewards.ndim != 1 or not np.isfinite(self.rewards).all():
            raise InputError("its rewards should be one finite number for each step.")
        _check("observations", self.observations, steps + 1, observed, False)
        _check("actions", self.actions, steps, action_space, is_bounded)
        if (frames := getattr(observed, "frames", 1)) > 1:
            seen, each = self.observations[:-1], self.observations.shape[-1] // frames
            if not np.array_equal(seen[1:, ..., :-each], seen[:-1, ..., each:]):
                raise InputError(
                    "its observations are not the latest frames, with the oldest first."
                )


class Source(ABC):
    """Stored episodes, in one of the formats."""

    count: int
    """The number of episodes."""
    steps: int | None = None
    """How many steps it claims to hold."""
    spaces: tuple[Space[Any], Space[Any]] | None = None
    """The observation and action spaces, if it declares them."""
    game: str | None = None
    """Procgen's `env_name`, if the kit recorded it."""
    has_jpeg_frames = False
    """Whether its images were stored with lossy compression."""

    @abstractmethod
    def read(self, numbers: Sequence[int]) -> Iterator[Trajectory]: ...


def check_spaces(name: str, declared: Space[Any], wanted: Space[Any]) -> None:
    """Refuse a space that differs from the env's, ignoring the bounds of observations."""

    def outline(space: Any) -> Any:
        if not isinstance(space, spaces.Box):
            return space
        bounds = np.round([space.low, space.high], 4).tolist() if name == "actions" else None
        return [space.shape, np.dtype(space.dtype).kind == "f", bounds]

    if tree_map(outline, space_tree(declared)) != tree_map(outline, space_tree(wanted)):
        raise InputError(
            f"its {name} are {declared!s:.200}, but the env's are {wanted!s:.200}."
            " Use the env and env_config in which it was recorded."
        )


def _check(name: str, arrays: Tree, count: int, space: Space[Any], is_bounded: bool) -> None:
    def check(leaf: Any, values: Any) -> None:
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise InputError(f"its {name} are not an array of numbers.")
        if len(values) != count:
            raise InputError(f"is cut short: it has {len(values):,} {name} instead of {count:,}.")
        is_column = not leaf.shape and values.shape[1:] == (1,)
        if values.shape[1:] != leaf.shape and not is_column:
            raise InputError(
                f"its {name} have the shape {values.shape[1:]}, but the env's are {leaf!s:.200}."
            )
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InputError(f"its {name} hold NaN or infinity.")
        if not _fits(values, leaf, is_bounded):
            raise InputError(
                f"its {name} are {values.dtype} from {values.min():g} to {values.max():g},"
                f" but the env's are {leaf!s:.200}."
            )

    if isinstance(space, spaces.Dict | spaces.Tuple) and isinstance(arrays, np.ndarray):
        raise InputError(f"its {name} are one array, but the env's are {space!s:.200}.")
    tree_map(check, space_tree(space), arrays)


def _fits(values: NDArray[Any], space: Any, is_bounded: bool) -> bool:
    if isinstance(space, spaces.Box):
        if space.dtype == np.uint8 and values.dtype != np.uint8:
            return False
        if not is_bounded:
            return True
        slack = _SLACK * (space.high.astype(float) - space.low)
        return bool(((values >= space.low - slack) & (values <= space.high + slack)).all())
    choices = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    counted = values.astype(float) - getattr(space, "start", 0)
    is_choice = (counted >= 0) & (counted < (space.n if choices is None else choices))
    return bool((is_choice & (counted % 1 == 0)).all())
