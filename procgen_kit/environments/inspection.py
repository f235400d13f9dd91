"""Playing an env at random to find what is wrong with it."""

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import DelayObservation, FrameStackObservation

from procgen_kit.environments.faults import layers
from procgen_kit.environments.joint_env import JointEnv
from procgen_kit.environments.masked_env import (
    MaskedEnv,
    legal_options,
    refuse_turn_based_task,
    refuse_unread_masks,
    with_action_masks,
)
from procgen_kit.environments.masks import action_sizes, sample_legal
from procgen_kit.environments.one_env import raw_reset, raw_step
from procgen_kit.environments.python_envs import EnvSlot, PythonEnvs
from procgen_kit.environments.spaces import reward_shape, space_tree
from procgen_kit.environments.vector_env import Meter, Rows, Step, VectorEnv
from procgen_kit.environments.verdicts import judge_info, judge_observation, judge_outcome
from procgen_kit.errors import InputError, RunError, describe, located
from procgen_kit.trees import Tree, leaves, take, tree_map

_FEWEST_STEPS, _MOST_STEPS = 200, 5000
"""A long play goes on between these until an episode has ended."""
_SEEDS = (11, 22, 33)
_SHORT_STEPS = 40
_CUT_OFFS = np.array([13, 17, 23])
"""In a short play each env is reset after its own number of steps, as `horizon` may do."""
_REUSE = "returns the same array each time and changes it in place"
_SUBSET_HINT = "\nOnly some envs were stepped. Arrays need one entry for each env in `rows`."

Trace = list[int]
"""A checksum of all that one env returned, for each call."""


class Inspection:
    """`run` raises InputError for the first fault. `announce` hears of each call to the env."""

    def __init__(
        self,
        make: Callable[[Sequence[int]], Any],
        announce: Callable[[str], None] = lambda doing: None,
    ) -> None:
        self.warnings: list[str] = []
        self._make, self._announce = make, announce

    def run(self) -> None:
        with self._open(_SEEDS[:1]) as env:
            for name in ("observation_space", "action_space"):
                with self._call(name):
                    if not isinstance(space := getattr(env, name), gymnasium.Space):
                        raise InputError(f"should be a Gymnasium space, not {space!r:.60}.")
                    space_tree(space)
            refuse_turn_based_task(env)
            *_, game = layers(env)
            if isinstance(game, PythonEnvs):
                self._play_raw(game)
            (first,) = self._play(env, _FEWEST_STEPS, until_an_end=True)
        with self._open(_SEEDS[:1]) as env:
            (again,) = self._play(env, _FEWEST_STEPS, until_an_end=True)
        if first != again:
            raise InputError(
                "two plays with the same seed and the same actions differ, so runs cannot be"
                " repeated. Draw all random numbers from the seed: in a Gymnasium env, call"
                " super().reset(seed=seed) and use self.np_random."
            )
        self._compare_subsets(isinstance(game, PythonEnvs))

    def _play_raw(self, game: PythonEnvs) -> None:
        """The vector copies into arrays of its own, which hides wrong shapes and dtypes."""
        with self._call("making the env"):
            env = game.make_one(EnvSlot(_SEEDS[0], Meter(1), 0))
        if isinstance(env, JointEnv):
            env.is_judged = True
        with self._closing(env):
            actions, has_ended = _action_source(env.action_space, 0), False
            watch, ended = _Watch(), True
            for count in range(_MOST_STEPS):
                if ended:
                    with self._call("reset"):
                        observation, info = raw_reset(env, None if count else _SEEDS[0])
                        judge_observation(env.observation_space, observation, ())
                        judge_info(info)
                with self._call(f"step {count + 1}"):
                    action = actions(legal_options(env, observation, info))
                    observation, *rest = raw_step(env, action)
                    info = rest[3]
                    judge_observation(env.observation_space, observation, ())
                    judge_outcome(
                        rest[0], rest[1], rest[2], rest[3], (), reward_shape(env.observation_space)
                    )
                self._note_reuse(watch, observation)
                ended = rest[1] or rest[2]
                has_ended |= bool(ended)
                if has_ended and count >= _FEWEST_STEPS:
                    break
            self._look_under_wrappers(env)

    def _look_under_wrappers(self, env: gymnasium.Env[Any, Any]) -> None:
        while isinstance(env, gymnasium.Wrapper):
            wrapper, env = env, env.env
            if isinstance(wrapper, FrameStackObservation | DelayObservation):
                with self._call(f"the env beneath {type(wrapper).__name__}"):
                    watch, actions = _Watch(), _action_source(env.action_space, 0)
                    ended = True
                    for _ in range(_SHORT_STEPS):
                        if ended:
                            observation, info = raw_reset(env, None)
                        action = actions(legal_options(env, observation, info))
                        observation, _, *flags, info = raw_step(env, action)
                        ended = any(flags)
                        if watch.sees_reuse(observation):
                            raise InputError(
                                f"it {_REUSE}, so the wrapper's older observations are"
                                " overwritten. Return a copy."
                            )

    def _compare_subsets(self, is_python: bool) -> None:
        together = self._short_play(_SEEDS)
        if together == self._short_play(_SEEDS, in_subsets=True):
            return
        if is_python:
            raise InputError(
                "an env's episodes depend on when the other copies of it are stepped. They share"
                " state, such as a class attribute or a global. Keep it on self."
            )
        # Before its first reset, only shared random numbers can tie an env to the others' seeds.
        for shift in range(100, 108):
            others = [seed if row == 1 else seed + shift for row, seed in enumerate(_SEEDS)]
            beside_others = self._short_play(others, first_episode=True)
            if beside_others[1] != together[1][: len(beside_others[1])]:
                self._warn(
                    "the envs of the vector share their random numbers. That trains well, but"
                    " leaves unchecked whether a call on some `rows` disturbs the others."
                )
                return
        raise InputError(
            "an env plays differently when it is stepped or reset apart from the others. reset and"
            " step should change only the envs in `rows`, and actions[i] belongs to env rows[i]."
        )

    def _short_play(self, seeds: Sequence[int], **how: bool) -> list[Trace]:
        with self._open(seeds) as env:
            return self._play(env, _SHORT_STEPS, **how)

    def _play(
        self,
        env: VectorEnv,
        steps: int,
        until_an_end: bool = False,
        in_subsets: bool = False,
        first_episode: bool = False,
    ) -> list[Trace]:
        """Each env gets the same actions, whichever others move with it."""
        with self._call("reset"):
            env = with_action_masks(env) if action_sizes(env.action_space) else env
        legal = env.legal if isinstance(env, MaskedEnv) else [None] * env.num_envs
        everyone, chooser, watch = np.arange(env.num_envs), np.random.default_rng(0), _Watch()
        sources = [_action_source(env.action_space, row) for row in everyone.tolist()]
        traces: list[Trace] = [[] for _ in everyone]
        taken, ages = np.zeros_like(everyone), np.zeros_like(everyone)
        goal = _MOST_STEPS if until_an_end else steps

        def record(rows: Rows, observations: Tree, *rest: Any) -> None:
            self._note_reuse(watch, observations)
            for at, row in enumerate(rows):
                traces[row].append(_checksum(take((observations, *rest), at)))

        def reset(rows: Rows) -> None:
            with self._call(f"reset of rows {rows.tolist()}"):
                observations = env.reset(rows)
                judge_observation(env.observation_space, observations, rows.shape)
            record(rows, observations)
            ages[rows] = 0

        reset(everyone)
        while len(rows := np.flatnonzero(taken < goal)):
            if in_subsets:
                rows = np.sort(chooser.choice(rows, chooser.integers(len(rows)) + 1, replace=False))
            chosen = (sources[row](legal[row]) for row in rows)
            actions = tree_map(lambda *each: np.stack(each), *chosen)
            hint = _SUBSET_HINT if len(rows) < env.num_envs else ""
            with self._call(f"step {taken[rows].max() + 1} of rows {rows.tolist()}", hint):
                step = env.step(actions, rows)
                if not isinstance(step, Step):
                    raise InputError(f"it should return a Step, not a {type(step).__name__}.")
                judge_observation(env.observation_space, step.observations, rows.shape)
                judge_outcome(*step[1:], rows.shape, reward_shape(env.observation_space))
                refuse_unread_masks(env, step.info)
            record(rows, *step[:4])
            taken[rows] += 1
            ages[rows] += 1
            ends = step.terminated | step.truncated
            if not until_an_end:
                ends |= ages[rows] == _CUT_OFFS[rows]
            if ends.any():
                if first_episode:
                    break
                goal = steps
                reset(rows[ends])
        if goal == _MOST_STEPS:
            self._warn(
                f"no episode ended within {_MOST_STEPS:,} random steps, and results count only"
                " finished episodes. If they never end, set config.horizon."
            )
        return traces

    @contextmanager
    def _open(self, seeds: Sequence[int]) -> Iterator[VectorEnv]:
        with self._call("making the env"):
            env = self._make(list(seeds))
            if not isinstance(env, VectorEnv) or env.num_envs != len(seeds):
                raise InputError(
                    "it should be a VectorEnv with one env per seed."
                    " For one Gymnasium env, use register_env."
                )
        with self._closing(env):
            yield env

    @contextmanager
    def _closing(self, env: Any) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(Exception):  # The first fault is the one to report.
                env.close()
            raise
        with self._call("close"):
            env.close()

    @contextmanager
    def _call(self, doing: str, hint: str = "") -> Iterator[None]:
        self._announce(doing)
        try:
            with located(doing):
                yield
        except (InputError, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"{doing} raised {describe(error)}{hint}") from None

    def _note_reuse(self, watch: "_Watch", observation: Tree) -> None:
        if watch.sees_reuse(observation):
            self._warn(
                f"the env {_REUSE}. The kit copies it in time, but a wrapper or callback that keeps"
                " an observation would see it change."
            )

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


class _Watch:
    def __init__(self) -> None:
        self._held: Tree = ()
        self._checksum = _checksum(())

    def sees_reuse(self, observation: Tree) -> bool:
        """Whether the observation before this one has changed since it was returned."""
        has_changed = _checksum(self._held) != self._checksum
        self._held, self._checksum = observation, _checksum(observation)
        return has_changed


def _checksum(tree: Tree) -> int:
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in leaves(tree)))


def _action_source(space: gymnasium.Space[Any], seed: int) -> Callable[[Any], Any]:
    """Return a function from the legal options, or None for all, to a random action."""
    space = copy.deepcopy(space)
    space.seed(seed)
    return lambda legal: (
        space.sample() if legal is None else sample_legal(legal, space, space.np_random)
    )
