"""Finding an env's action masks, whichever convention it follows, and passing them on."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from procgen_kit.environments.faults import FaultGuard, layers
from procgen_kit.environments.masks import (
    MASK_KEY,
    MaskedSpace,
    action_sizes,
    at_path,
    flags_of_one,
    mask_path,
    require_a_legal_action,
)
from procgen_kit.environments.pools import EnvPoolEnvs, family, task_spec
from procgen_kit.environments.python_envs import PythonEnvs, has_mask_method
from procgen_kit.environments.spaces import AgentSpace
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError
from procgen_kit.trees import Tree, leaves

OPT_OUT = "To ignore the masks, write `action_masks: false` beside `env`."
MaskReader = Callable[[Rows, Mapping[str, Any] | None], Any]
"""Returns the masks of these envs, given the `info` of their step, or None after a reset."""


class MaskedEnv(VectorWrapper):
    """Observes a `MaskedSpace`. A mask without a legal action, or an illegal one, is an error."""

    observation_space: MaskedSpace

    def __init__(self, env: VectorEnv, read: MaskReader | None) -> None:
        """Without `read`, the masks are in the observations."""
        super().__init__(env)
        self.observation_space = MaskedSpace(env.observation_space, env.action_space)
        self._read, sizes = read, action_sizes(env.action_space)
        self._offsets = np.cumsum([0, *sizes[:-1]]) - np.ravel(
            getattr(env.action_space, "start", 0)
        )
        self.legal = np.ones((env.num_envs, sum(sizes)), bool)
        """Which options each env allows now."""

    def reset(self, rows: Rows) -> Tree:
        return self._observe(self.env.reset(rows), rows, None, np.ones(len(rows), bool))

    def step(self, actions: Tree, rows: Rows) -> Step:
        options = np.reshape(actions, (len(rows), -1)) + self._offsets
        if not (allowed := self.legal[rows[:, None], options.astype(int)].all(1)).all():
            raise InputError(f"the action mask forbids the action {actions[allowed.argmin()]}.")
        step = self.env.step(actions, rows)
        goes_on = ~(step.terminated | step.truncated)
        if self._meter.lost:
            goes_on &= ~np.isin(rows, list(self._meter.lost))
        return step._replace(
            observations=self._observe(step.observations, rows, step.info, goes_on)
        )

    def _observe(self, observations: Tree, rows: Rows, info: Any, goes_on: Any) -> Tree:
        space = self.observation_space
        if self._read is None:
            legal = space.legal(observations)
        else:
            legal = np.ones_like(self.legal[rows])
            for at, mask in enumerate(self._read(rows, info)):
                if mask is not None:
                    legal[at] = flags_of_one(mask, self.action_space)
                elif goes_on[at]:
                    raise InputError(f'info["{MASK_KEY}"] is missing from some steps or resets.')
        require_a_legal_action(legal[goes_on], self.action_space)
        self.legal[rows] = legal
        return space.with_masks(observations, legal)


def with_action_masks(
    env: VectorEnv,
    timeout_s: float | None = None,
    wrap: Callable[[VectorEnv], VectorEnv] = lambda env: env,
) -> VectorEnv:
    """Return `wrap(env)`, as a `MaskedEnv` if `env` gives action masks.

    To see whether a Gymnasium env has them in its `info`, its first reset is made now, within
    `timeout_s`.
    """
    if isinstance(env.observation_space, AgentSpace):  # It has its own.
        return wrap(env)
    is_observed = bool(mask_path(env.observation_space))
    is_discrete = bool(action_sizes(env.action_space))
    if is_observed and not is_discrete:
        raise InputError(
            f"an {MASK_KEY} needs Discrete, MultiDiscrete or MultiBinary actions, not"
            f" {env.action_space}. {OPT_OUT}"
        )
    read = _find_reader(env, timeout_s) if is_discrete and not is_observed else None
    wrapped = wrap(env)
    if is_observed and not mask_path(wrapped.observation_space):
        raise InputError(
            f"config.preprocessor would remove the observation's {MASK_KEY}. Give the mask in"
            f" `info` instead. {OPT_OUT}"
        )
    if is_observed or read:
        return MaskedEnv(wrapped, read)
    wrapped._meter.refuses_info_masks = is_discrete
    return wrapped


def refuse_unread_masks(env: VectorEnv, info: Mapping[str, Any]) -> None:
    """Raise InputError if a step's `info` has action masks that `with_action_masks` cannot read."""
    if (
        env._meter.refuses_info_masks
        and MASK_KEY in info
        and any(mask is not None for mask in info[MASK_KEY])
    ):
        raise InputError(
            f'info["{MASK_KEY}"] is not read, as a vector env\'s reset has no info. Put the masks'
            f" in the observations, or give the env an action_masks method. {OPT_OUT}"
        )


def legal_options(env: gymnasium.Env[Any, Any], observation: Tree, info: Any) -> Any:
    """Return booleans `[option]` for one env's next action, or None if it gives no mask."""
    if isinstance(env.observation_space, AgentSpace) or not action_sizes(env.action_space):
        return None
    if path := mask_path(env.observation_space):
        mask = at_path(observation, path)
        mask = leaves(mask) if isinstance(mask, dict) else mask
    elif (mask := info.get(MASK_KEY)) is None and has_mask_method(env):
        mask = env.get_wrapper_attr("action_masks")()
    if mask is None:
        return None
    legal = flags_of_one(mask, env.action_space)
    require_a_legal_action(legal[None], env.action_space)
    return legal


def refuse_turn_based_task(env: VectorEnv) -> None:
    """Raise InputError for one of EnvPool's board or card games that has several players."""
    *_, game = layers(env)
    if _is_board_game(game) and (players := _players(game)) > 1:
        raise InputError(
            f"EnvPool's {game._task} is a turn-based game for {players} players, which the kit"  # type: ignore[attr-defined]
            " cannot play. Write a Gymnasium env in which an opponent makes the other moves."
        )


def _is_board_game(game: VectorEnv) -> bool:
    return type(game) is EnvPoolEnvs and family(game._task) == "pgx"


def _players(game: Any) -> int:
    return int(task_spec(game._task, game._settings).config.max_num_players)


def _find_reader(env: VectorEnv, timeout_s: float | None) -> MaskReader | None:
    for layer in layers(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return lambda rows, info: np.asarray(method())[rows]
    game: Any = layer
    if isinstance(game, PythonEnvs) and game.find_masks(FaultGuard(timeout_s)):
        return lambda rows, info: [game.masks[row] for row in rows.tolist()]
    if _is_board_game(game):
        return lambda rows, info: (info or game.reset_info)["legal_action_mask"]
    return None
