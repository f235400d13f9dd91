import sys

import pytest
from helpers import skip_without_extras, write
from recorded import data_for

from procgen_kit.cli.app import main
from procgen_kit.environments import inspection
from procgen_kit.plugins import registry
from procgen_kit.plugins.env_lookup import find_env

ONE_ENV = """
    import os, time
    import gymnasium, numpy as np
    from gymnasium import spaces
    from procgen_kit.api import register_env

    class Mine(gymnasium.Env):
        observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
        shared = []

        def __init__(self):
            self.buffer = np.zeros(2, np.float32)
            {init}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.count = 0
            {reset}
            return np.zeros(2, np.float32), {{}}

        def step(self, action):
            self.count += 1
            seen = self.np_random.random(2, np.float32)
            reward, done, info = 1, self.count == 9, {{}}
            {step}
            return seen, reward, done, False, info

    register_env("mine")(lambda options: {make})
"""
VECTOR = """
    import numpy as np
    from gymnasium import spaces
    from procgen_kit.api import Simulator, Step, register_vector_env

    @register_vector_env("mine")
    class Mine(Simulator):
        def __init__(self, options, seeds):
            super().__init__(len(seeds), spaces.Box(0, 99, (1,)), spaces.Discrete(2))
            self.at = np.zeros((len(seeds), 1), np.float32)
            self.rng = np.random.default_rng(seeds)

        def reset(self, rows):
            self.at[rows] = 0
            {reset}
            return self.at[rows]

        def simulate(self, actions, rows):
            self.at[rows, 0] += actions
            rewards, info = np.ones(len(rows)), {{}}
            {step}
            ended = self.at[rows, 0] >= 9
            return Step(self.at[rows], rewards, ended, ended & False, info)
"""
REUSE = "self.buffer[:] = seen; seen = self.buffer"
SHIPPED = [*registry.load_all("envs"), "LunarLander-v3", "Hopper-v5"]


@pytest.fixture
def check(workspace, monkeypatch, capsys):
    monkeypatch.setattr(inspection, "_FEWEST_STEPS", 20)
    monkeypatch.setattr(inspection, "_MOST_STEPS", 100)

    def check(template, *arguments, **lines):
        blank = {"init": "", "reset": "", "step": "", "make": "Mine()"}
        write(workspace / "envs/mine.py", template.format(**blank | lines))
        monkeypatch.setattr(sys, "argv", ["procgen-kit", *(arguments or ["mine"])])
        with pytest.raises(SystemExit) as ending:
            main("check-env", workspace)
        return ending.value.code, "".join(capsys.readouterr())

    return check


@pytest.mark.parametrize(
    ("template", "lines", "message"),
    [
        (ONE_ENV, {"init": "1 / 0"}, "making the env raised ZeroDivisionError"),
        (ONE_ENV, {"init": "self.action_space = spaces.Text(3)"}, "action_space: the space Text"),
        (ONE_ENV, {"init": "self.observation_space = spaces.Text(3)"}, "not an array of fixed"),
        (ONE_ENV, {"reset": "1 / 0"}, "reset raised ZeroDivisionError"),
        (ONE_ENV, {"reset": "return self.buffer"}, "should return (observation, info)"),
        (ONE_ENV, {"reset": "return self.buffer, None"}, "info should be a dict"),
        (ONE_ENV, {"step": "assert self.count < 7"}, "step 7 raised AssertionError"),
        (ONE_ENV, {"step": "return seen, reward, done, info"}, "not 4 values"),
        (ONE_ENV, {"step": "seen[1] = 3"}, "holds 3, outside its space"),
        (ONE_ENV, {"step": "seen = seen[:1]"}, "shape (2,), but has the shape (1,)"),
        (ONE_ENV, {"step": "seen = seen.astype(float)"}, "dtype float64"),
        (ONE_ENV, {"step": "seen[0] = np.nan"}, "NaN"),
        (ONE_ENV, {"step": "reward = np.inf"}, "reward should be finite"),
        (ONE_ENV, {"step": "reward = np.ones(1)"}, "reward should be a single value"),
        (ONE_ENV, {"step": "reward = None"}, "reward should be numeric"),
        (ONE_ENV, {"step": "done = int(done)"}, "terminated should be True or False"),
        (ONE_ENV, {"step": "info = []"}, "info should be a dict"),
        (ONE_ENV, {"step": "reward = np.random.random()"}, "same seed"),
        (ONE_ENV, {"step": "os.kill(os.getpid(), 9)"}, "step 1 ended its process (signal 9"),
        (
            ONE_ENV,
            {
                "reset": "self.shared.clear()",
                "step": "self.shared += [0]; reward = len(self.shared)",
            },
            "share state",
        ),
        (
            ONE_ENV,
            {"step": REUSE, "make": "gymnasium.wrappers.FrameStackObservation(Mine(), 2)"},
            "Return a copy",
        ),
        (VECTOR, {"reset": "self.at[:] = 0"}, "only the envs in `rows`"),
        (VECTOR, {"reset": "return self.at.copy()"}, "one entry for each env in `rows`"),
        (VECTOR, {"step": "self.at += 0.5"}, "only the envs in `rows`"),
        (VECTOR, {"step": "rewards = np.ones(self.num_envs)"}, "one entry for each env"),
        (VECTOR, {"step": "info = {'level': 3}"}, "info['level'] should have one entry"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named(check, template, lines, message):
    status, text = check(template, **lines)
    assert (status, message in text, "Traceback" in text) == (2, True, False), text


@pytest.mark.parametrize(
    ("template", "step", "warning"),
    [
        (ONE_ENV, "", ""),
        (VECTOR, "", ""),
        (ONE_ENV, "done = False", "no episode ended"),
        (ONE_ENV, REUSE, "changes it in place"),
        (VECTOR, "rewards = self.rng.random(len(rows))", "share their random numbers"),
    ],
    ids=["one", "vector", "endless", "reuse", "shared generator"],
)
def test_a_valid_env_passes_with_at_most_a_warning(check, template, step, warning):
    status, text = check(template, step=step)
    assert (status, warning in text, text.count("Warning")) == (0, True, bool(warning)), text


def test_a_hang_is_cut_short(check):
    status, text = check(ONE_ENV, "mine", "--timeout", "0.5", step="time.sleep(600)")
    assert (status, "hangs" in text) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mien"], "Did you mean 'mine'"),
        (["mine", "--config", '{"size": 3}'], "size: unknown key"),
        (["mine", "--config", "[1]"], "--config"),
    ],
)
def test_bad_input_is_explained(check, arguments, message):
    status, text = check(ONE_ENV, *arguments)
    assert (status, message in text) == (2, True), text


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_env_is_sound(name, monkeypatch):
    monkeypatch.setattr(inspection, "_MOST_STEPS", 10)  # The command itself plays for longer.
    monkeypatch.setattr(inspection, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(inspection, "_SHORT_STEPS", 15)
    monkeypatch.setattr(inspection, "_SEEDS", (11, 22))
    plugin = find_env(name)
    options = plugin.options(**data_for("PPO", name).get("env_config", {}))
    checker = inspection.Inspection(lambda seeds: plugin.factory(options, seeds))
    with skip_without_extras():
        checker.run()
    assert not [warning for warning in checker.warnings if "in place" in warning]
