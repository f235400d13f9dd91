"""What every multi-agent adapter promises, as a PettingZoo env."""

import importlib.util
import random
import sys

import numpy as np
import pytest
from helpers import ROOT, Loop, skip_without_extras
from multi_agent_games import (
    FAMILIES,
    assert_within_spaces,
    every_family,
    in_fresh_process,
    make,
    make_brief,
    play,
)
from pettingzoo.test import parallel_api_test, parallel_seed_test

from envs.multi_agent.smax import Smax, _Rules
from procgen_kit.api import InputError
from procgen_kit.loading.trials import load_trials


@every_family
def test_passes_pettingzoos_own_tests(name):
    parallel_api_test(make_brief(name), num_cycles=10)
    parallel_seed_test(lambda: make_brief(name), num_cycles=10)
    assert_within_spaces(make_brief(name))


@every_family
def test_the_seed_alone_decides_a_game(name):
    """Whatever the env played before, another env does meanwhile, or the global generators hold."""
    env, other = make(name), make(name)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    first = list(play(env, 1, 40))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before[:2]
    assert np.random.get_state()[2] == before[2]

    random.random(), np.random.random()
    again, different = zip(*zip(play(env, 1, 40), play(other, 2, 40), strict=True), strict=True)
    np.testing.assert_equal(list(again), first)
    with pytest.raises(AssertionError):
        np.testing.assert_equal(list(different), first)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"football"}))
def test_a_time_out_is_truncation(name):
    env = make_brief(name)
    ends = [(set(step[2].values()), set(step[3].values())) for step in play(env, 0, 3)]
    assert ends == [({False}, {False}), ({False}, {False}), ({False}, {True})]


@every_family
def test_draws_without_a_display(name, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    env, other = make(name), make(name)
    other.close()
    first, *_, last = (env.render() for _ in play(env, 0, 3))
    assert (first.dtype, first.ndim, first.shape[2]) == (np.uint8, 3, 3)
    assert first.shape == last.shape
    assert (first != last).any()
    env.close()


def test_games_load_only_when_played_and_leave_no_trace(tmp_path):
    installed = [name for name, family in FAMILIES.items() if importlib.util.find_spec(family[2])]
    code = f"""
from pathlib import Path
import numpy as np
from procgen_kit.plugins import registry
registry.use_workspace(Path.cwd())
plugins = registry.load_all("envs")
assert not {{*{[family[2] for family in FAMILIES.values()]}, "pygame", "jax"}} & sys.modules.keys()
def shared():
    return sys.modules.get("gym"), sys.modules.get("cv2"), np.get_printoptions(), sys.stdout
before = shared()
for name, adapter in {[(name, FAMILIES[name][0].__name__) for name in installed]}:
    env = getattr(sys.modules["envs.multi_agent." + name], adapter)(plugins[name].options())
    env.reset()
    env.step({{agent: env.action_space(agent).sample() for agent in env.agents}})
    env.close()
assert shared() == before
print("only this")
"""
    assert in_fresh_process(code, tmp_path) == "only this\n"
    assert not list(tmp_path.iterdir())


@every_family
def test_a_missing_game_says_how_to_install_it(name, monkeypatch):
    adapter, options, package = FAMILIES[name]
    for module in [package, *(it for it in sys.modules if it.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setitem(Smax.__init__.__globals__, "_shared_rules", _Rules)  # Not from the cache.
    with pytest.raises(InputError, match=f"-m pip install .*{package.replace('_', '-')}") as error:
        adapter(options())
    command = str(error.value).partition(" -m ")[2].splitlines()[0]
    assert f"`{command}`" in (ROOT / "docs/multi-agent-envs.md").read_text()


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("particle_world", {"scenario": "simple_sprad"}, "simple_spread"),
        ("particle_world", {"num_good": 2}, "num_good: simple_spread has no such option.*N, local"),
        ("joint_catch", {"predators": 2, "catchers": 3}, "catchers should be at most predators"),
        ("joint_catch", {"reach": 0.1}, "reach: should be greater than 0.125"),
        ("multi_agent_mujoco", {"robot": "Hopper", "partition": "2x3"}, "3x1 for Hopper"),
        ("slime_volleyball", {"lives": 0}, "lives: should be greater than 0"),
        ("overcooked", {"layout": "cramped"}, "cramped_room"),
        ("go_bigger", {"teams": 2}, "teams: unknown key"),
        ("smax", {"map": "corridor"}, "map: should be '3m'"),
        ("football", {"players": 5}, "players: academy_3_vs_1_with_keeper has only 4"),
    ],
)
def test_bad_options_are_named(name, config, message):
    with pytest.raises(InputError, match=message):
        make(name, **config)


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("experiments/multi_agent_envs/*.yaml")), ids=lambda file: file.stem
)
def test_each_experiment_makes_an_update(file):
    (trial,) = load_trials(file)
    small = {"num_envs_per_env_runner": 1, "train_batch_size": 16}
    if trial.experiment.run == "MAPPO":
        small |= {"minibatch_size": 16, "num_epochs": 1}
    else:
        small |= {"num_steps_sampled_before_learning_starts": 32}
    with skip_without_extras():
        loop = Loop(trial.with_config(**small))
    metrics = loop.train()
    while not (losses := [value for key, value in metrics.items() if key.endswith("total_loss")]):
        assert loop.timesteps < 200
        metrics = loop.train()
    assert np.isfinite(losses).all()
