import time

import gymnasium
import numpy as np
import pytest
from helpers import Counting, Loop, make_trial

from procgen_kit.environments.faults import EnvTimeoutError, FaultGuard, Renewing
from procgen_kit.environments.python_envs import PythonEnvs
from procgen_kit.evaluation.episodes import play_episodes
from procgen_kit.evaluation.video import VideoRecorder


class FourSteps(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, trouble):
        self.trouble = trouble

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.trouble()
        self.count += 1
        return np.full(1, self.count), 1.0, self.count == 4, False, {}


def crash():
    raise ZeroDivisionError("the user's bug")


def hang():
    time.sleep(600)


def on_call(number, fault):
    calls = iter(range(1, 10**6))
    return lambda: fault() if next(calls) == number else None


def guarded(env, guard):
    loop = Loop(make_trial(run="RandomPolicy"), env)
    loop.sampler._guard = env.guard = guard
    return loop


@pytest.mark.parametrize("fault", [crash, hang])
def test_one_failing_env_is_renewed_and_its_episode_dropped(fault):
    trouble = on_call(6, fault)  # The third step of the second env.
    loop = guarded(PythonEnvs(lambda: FourSteps(trouble), [0, 1]), FaultGuard(1))
    sample = loop.sample(8)
    assert sample.env_faults == 1
    assert sample.batch.observations[..., 0].T.tolist() == [
        [0, 1, 2, 3, 0, 1, 2, 3, 0],
        [0, 1, 2, 0, 1, 2, 3, 0, 1],
    ]
    assert sample.batch.timeout_observations.tolist() == [[2]]
    assert [outcome.total_reward for outcome in sample.outcomes] == [4, 4, 4]


@pytest.mark.parametrize(("fault", "error"), [(crash, ZeroDivisionError), (hang, EnvTimeoutError)])
def test_an_env_that_always_fails_raises_its_own_error(fault, error):
    with pytest.raises(error):
        guarded(PythonEnvs(lambda: FourSteps(fault), [0, 1]), FaultGuard(0.1)).sample(100)


def test_a_failing_vector_is_renewed_whole():
    trouble = on_call(3, crash)

    class Fragile(Counting):
        def simulate(self, actions, rows):
            trouble()
            return super().simulate(actions, rows)

    guard = FaultGuard(None)
    sample = guarded(Renewing(Fragile([4, 4]), lambda _: Fragile([4, 4]), guard), guard).sample(7)
    assert sample.batch.observations[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 3, 0]
    assert ([outcome.length for outcome in sample.outcomes], sample.game_steps) == ([4, 4], 14)


def test_a_vector_that_fails_at_each_episodes_end_fails_the_run_soon():
    class Buggy(Counting):
        def simulate(self, actions, rows):
            step = super().simulate(actions, rows)
            return crash() if step.terminated.any() else step

    guard = FaultGuard(None)
    loop = guarded(Renewing(Buggy([4] * 64), lambda _: Buggy([4] * 64), guard), guard)
    with pytest.raises(ZeroDivisionError):
        loop.sample(12)


def test_evaluation_does_not_play_a_lost_episode_again():
    trouble = on_call(3, crash)
    loop = guarded(PythonEnvs(lambda: FourSteps(trouble), [0, 1]), FaultGuard(None))
    outcomes = play_episodes(loop.sampler.player, 3, VideoRecorder(loop.env, None, 0))
    assert [outcome.total_reward for outcome in outcomes] == [4, 4]
