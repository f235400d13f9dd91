"""Tiny agents, and sessions of `watch` and `play` with them."""

import torch
from helpers import make_trial

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.viewer.players import AgentPlayer
from procgen_kit.viewer.session import Session, Setup

HOSTILE = "<img src=x onerror=window.hacked=1>"
PROCGEN = "procgen_env_wrapper"
TINY = {"conv_filters": [[4, [8, 8], 8]], "post_fcnet_hiddens": [8]}


def checkpoint(folder, env=PROCGEN, run="PPO", name="test", seed=0, **config):
    model = TINY if "procgen" in env else {"fcnet_hiddens": [4]}
    config = {"horizon": 30, **config, "model": model | config.get("model", {})}
    trial = make_trial(env, run, **config)
    torch.manual_seed(seed)
    spaces = trial.make_env([0, 1])
    weights = trial.make_policy(spaces.observation_space, spaces.action_space).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    write_checkpoint(folder / "checkpoint_000001", name, trial.to_dict(), {}, Snapshot(weights, {}))
    return find_checkpoint(folder, print)


def agent(folder, *args, **config):
    return AgentPlayer(checkpoint(folder, *args, **config), {}, "cpu")


def session_of(*players, level=3, **options):
    return Session(Setup(list(players), players[0].games, level, **options))


def finish(session):
    while session.work():
        pass
    return session


def frames(episode):
    return [moment.frame for moment in episode.moments]


def actions(episode):
    return [int(moment.action[0]) for moment in episode.moments[:-1]]


def press(session, key, steps):
    session.hold([key])
    for _ in range(steps):
        session.advance()
    session.hold([])


def two_agents(folder):
    """Return two coinrun agents. The second has memory and reduced actions."""
    other = {"model": {"use_lstm": True, "lstm_cell_size": 4}}
    other["env_config"] = {"reduced_actions": True}
    return [agent(folder / "a", name=HOSTILE), agent(folder / "b", seed=1, **other)]
