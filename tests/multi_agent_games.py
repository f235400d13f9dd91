"""Making and playing the multi-agent adapters. A test skips if its game is not installed."""

import importlib.util
import math
import subprocess
import sys
import typing

import numpy as np
import pytest
from helpers import ROOT

from envs.multi_agent.football import Football, FootballOptions
from envs.multi_agent.go_bigger import GoBigger, GoBiggerOptions
from envs.multi_agent.joint_catch import JointCatch, JointCatchOptions
from envs.multi_agent.multi_agent_mujoco import MujocoOptions, MultiAgentMujoco
from envs.multi_agent.overcooked import Overcooked, OvercookedOptions
from envs.multi_agent.particle_world import ParticleOptions, ParticleWorld
from envs.multi_agent.slime_volleyball import SlimeOptions, SlimeVolleyball
from envs.multi_agent.smax import Smax, SmaxOptions

FAMILIES = {
    "particle_world": (ParticleWorld, ParticleOptions, "mpe2"),
    "joint_catch": (JointCatch, JointCatchOptions, "mpe2"),
    "multi_agent_mujoco": (MultiAgentMujoco, MujocoOptions, "gymnasium_robotics"),
    "slime_volleyball": (SlimeVolleyball, SlimeOptions, "slimevolleygym"),
    "overcooked": (Overcooked, OvercookedOptions, "cogrid"),
    "go_bigger": (GoBigger, GoBiggerOptions, "gobigger"),
    "smax": (Smax, SmaxOptions, "jaxmarl"),
    "football": (Football, FootballOptions, "gfootball"),
}
THREE_STEPS = {
    "particle_world": {"max_cycles": 3},
    "slime_volleyball": {"max_frames": 10, "action_repeat": 4},
    "go_bigger": {"max_frames": 20},
    "football": {},
}
every_family = pytest.mark.parametrize("name", FAMILIES)


def make(name, **config):
    adapter, options, package = FAMILIES[name]
    parsed = options.parse(config, "env_config")
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")
    return adapter(parsed)


def make_brief(name):
    return make(name, **THREE_STEPS.get(name, {"max_steps": 3}))


def choices(name, option):
    return typing.get_args(FAMILIES[name][1].model_fields[option].annotation)


def random_actions(env, seen, rng):
    actions = {}
    for agent in env.agents:
        space = env.action_space(agent)
        if isinstance(seen[agent], dict):
            actions[agent] = rng.choice(np.flatnonzero(seen[agent]["action_mask"]))
        elif space.shape:
            actions[agent] = rng.uniform(space.low, space.high).astype(space.dtype)
        else:
            actions[agent] = rng.integers(space.n)
    return actions


def play(env, seed, steps):
    """Random play, through resets. Yields the observations and what else each step returns."""
    rng, (seen, _) = np.random.default_rng(0), env.reset(seed=seed)
    for _ in range(steps):
        seen, *rest = env.step(random_actions(env, seen, rng))
        yield seen, *rest
        if not env.agents:
            seen, _ = env.reset()


def assert_within_spaces(env, steps=3):
    for seen, rewards, *_ in play(env, 0, steps):
        assert all(seen[agent] in env.observation_space(agent) for agent in seen)
        assert all(type(reward) is float and math.isfinite(reward) for reward in rewards.values())
        assert not hasattr(env, "state_space") or env.state() in env.state_space


def in_fresh_process(code, cwd=ROOT):
    start = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
    done = subprocess.run(
        [sys.executable, "-c", start + code], cwd=cwd, capture_output=True, text=True
    )
    return done.stdout + done.stderr
