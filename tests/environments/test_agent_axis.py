"""PettingZoo envs on the dense path."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Loop, make_trial, newest_checkpoint, results, write, write_experiments
from pettingzoo import ParallelEnv

from procgen_kit.api import take
from procgen_kit.environments.inspection import Inspection
from procgen_kit.environments.joint_env import JointEnv
from procgen_kit.environments.python_envs import PythonEnvs, in_subprocesses
from procgen_kit.errors import InputError

SMALL = {"train_batch_size": 8, "minibatch_size": 8, "model": {"fcnet_hiddens": [4]}}


class Shifts(ParallelEnv):
    """`early` ends after step 1, `late` joins after step 2, and all time out after step 4.

    Agent number n sees n + 1 copies of the time, and is paid n + 1 a step.
    """

    possible_agents = ("early", "steady", "late")

    def __init__(self, moves=None, early_times_out=False):
        self.moves = moves or [spaces.Discrete(2), spaces.Discrete(3, start=5), spaces.Discrete(2)]
        self.early_times_out = early_times_out

    def observation_space(self, agent):
        return spaces.Box(0, 9, (self.possible_agents.index(agent) + 1,), np.float32)

    def action_space(self, agent):
        return self.moves[self.possible_agents.index(agent)]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["early", "steady"]
        return self.look(self.agents), self.infos()

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(self.action_space(name).contains(each) for name, each in actions.items())
        assert not isinstance(self.moves[1], spaces.Discrete) or actions["steady"] != 6
        self.time, self.actions = self.time + 1, actions
        told = self.agents + ["late"] * (self.time == 2)
        ends = {name: name == "early" and not self.early_times_out for name in told}
        cuts = {name: not ends[name] and (name == "early" or self.time == 4) for name in told}
        self.agents = [name for name in told if not (ends[name] or cuts[name])]
        paid = {name: self.possible_agents.index(name) + 1 for name in actions}
        return self.look(told), paid, ends, cuts, self.infos()

    def look(self, names):
        return {n: np.full(self.observation_space(n).shape, self.time, np.float32) for n in names}

    def infos(self):
        is_masked = isinstance(self.moves[1], spaces.Discrete)
        return {"steady": {"action_mask": np.array([1, 0, 1])} if is_masked else {}}


def loop_in(make, run="MAPPO", **config):
    return Loop(make_trial("errands", run, **SMALL | config), PythonEnvs(make, [0, 1]))


@pytest.mark.parametrize("apart", [False, True])
def test_agents_come_and_go_along_one_axis(apart):
    with in_subprocesses(apart):
        loop = loop_in(Shifts)
    sample = loop.sample(5)
    loop.env.close()
    batch, seen = sample.batch, sample.batch.observations
    assert batch.size == sample.game_steps == 10
    assert seen["present"][:5, 0].int().tolist() == [
        [1, 1, 0],
        [0, 1, 0],
        [0, 1, 1],
        [0, 1, 1],
        [1, 1, 0],
    ]
    assert batch.rewards[:4, 0].tolist() == [[1, 2, 0], [0, 2, 0], [0, 2, 3], [0, 2, 3]]
    assert seen["observations"][3, 0].tolist() == [[1, 0, 0], [3, 3, 0], [3, 3, 3]]
    assert seen["state"][3, 0].tolist() == [1, 0, 0, 3, 3, 0, 3, 3, 3]
    assert seen["terminated"][1, 0].tolist() == [True, False, False]
    assert seen["action_masks"][0, 0, :2].int().tolist() == [[1, 1, 0], [1, 0, 1]]
    assert batch.truncated[:, 0].tolist() == [False, False, False, True, False]
    assert batch.timeout_observations["present"][0].tolist() == [False, True, True]
    assert sample.outcomes[0].agent_returns == {"early": 1, "steady": 8, "late": 6}
    assert sample.outcomes[0].total_reward == 5


@pytest.mark.parametrize("times_out", [False, True])
def test_each_agent_has_its_own_return_and_only_a_time_out_bootstraps(times_out):
    plain = {"lambda": 1, "use_recurrent_policy": False}
    loop = loop_in(lambda: Shifts(early_times_out=times_out), gamma=0.5, **plain)
    loop.policy.values = lambda rows: torch.full((len(rows["members"]),), 16.0)
    data = loop.algorithm.prepare(loop.sample(4).batch)
    targets = [data["targets"][data["observations"]["ids"][:, n] == 1][::2] for n in range(3)]
    assert targets[0].tolist() == [1 + 8 * times_out]
    assert targets[1].tolist() == [4.75, 5.5, 7, 10]
    assert targets[2].tolist() == [8.5, 11]


@pytest.mark.parametrize("run", ["MAPPO", "MASAC", "QMIX"])
def test_no_policy_takes_a_masked_action(run):
    more = {"minibatch_size": 8} if run == "MAPPO" else {}
    trial = make_trial("errands", run, model={"fcnet_hiddens": [4]}, **more)
    batch = Loop(trial, PythonEnvs(Shifts, [0, 1])).sample(60).batch
    assert batch.observations["action_masks"][:-1].gather(-1, batch.actions[..., None]).all()
    assert set(batch.actions[..., 1].flatten().tolist()) == {0, 2}


@pytest.mark.parametrize(
    "moves",
    [
        [spaces.Box(2, 3, (1,)), spaces.Box(-9, -8, (2, 2)), spaces.Box(0, 1, (3,))],
        [spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[4, 0]), spaces.Discrete(2)],
    ],
)
def test_each_agent_gets_actions_of_its_own_space(moves):
    loop = loop_in(lambda: Shifts(moves), observation_filter="MeanStdFilter", num_epochs=1)
    assert np.isfinite(loop.train(3)["total_loss"])  # The env asserts the rest.


@pytest.mark.parametrize("run", ["QMIX", "WQMIX"])
def test_an_absent_agent_has_no_part_in_the_teams_value(run):
    loop = Loop(make_trial("errands", run), PythonEnvs(lambda: Shifts(None, True), [0]))
    batch = loop.sample(3).batch
    joint, q = take(batch.observations, slice(-1)), torch.ones(3, 1, 3, 3, requires_grad=True)
    (slopes,) = torch.autograd.grad(loop.policy.mix(q, batch.actions, joint).sum(), q)
    assert (slopes != 0).any(-1).equal(joint["present"])


def test_a_separate_network_standardises_its_own_agents_observations():
    loop = loop_in(Shifts, policies="separate", observation_filter="MeanStdFilter", num_epochs=1)
    loop.train()
    means = [w[0].item() for k, w in loop.policy.actors.state_dict().items() if k.endswith("mean")]
    assert means == [0, 1.5, 2.5]


def test_whole_numbers_are_rounded_and_doubles_stay_in_bounds():
    moves = [spaces.Box(0, 2, (1,), int), *[spaces.Box(-0.1, 0.1, (1,), float)] * 2]
    env = JointEnv(game := Shifts(moves))
    env.reset()
    env.step(np.array([[1.9], [0.1], [0]], np.float32))
    assert game.actions == {"early": 2, "steady": 0.1}


def test_masks_by_part_and_images_in_a_dict():
    class Rich(Shifts):
        def observation_space(self, agent):
            return spaces.Dict(a=spaces.Box(0, 255, (1, 1, 1), np.uint8), b=spaces.Discrete(2))

        def look(self, names):
            return {name: {"a": np.full((1, 1, 1), 51, np.uint8), "b": 1} for name in names}

        def infos(self):
            return {"steady": {"action_mask": (np.array([0, 1]), np.array([1, 0, 1]))}}

    seen, _ = JointEnv(Rich([spaces.MultiDiscrete([2, 3])] * 3)).reset()
    assert seen["observations"][0].tolist() == pytest.approx([0.2, 0, 1])
    assert np.flatnonzero(seen["action_masks"][1]).tolist() == [3, 5]


def test_mixed_kinds_of_action_are_refused():
    with pytest.raises(InputError, match="all discrete or all in a Box"):
        JointEnv(Shifts([spaces.Box(0, 1), spaces.Discrete(2), spaces.Discrete(2)]))


def test_check_env_names_the_agent_at_fault():
    class Short(Shifts):
        def look(self, names):
            return {name: np.zeros(1, np.float32) for name in names}

    Inspection(lambda seeds: PythonEnvs(Shifts, seeds)).run()
    with pytest.raises(InputError, match="observation of steady should have the shape"):
        Inspection(lambda seeds: PythonEnvs(Short, seeds)).run()


def test_a_module_is_named_without_a_plug_in(tmp_path, monkeypatch):
    text = """
        from envs.tasks.errands import ErrandOptions, Errands
        def parallel_env(**keys):
            return Errands(ErrandOptions(**keys))
    """
    write(tmp_path / "my_zoo.py", text)
    monkeypatch.syspath_prepend(tmp_path)
    trial = make_trial("pettingzoo/my_zoo", "MAPPO", env_config={"agents": 5}, **SMALL)
    assert Loop(trial).sample(2).batch.rewards.shape == (2, 1, 5)


def test_a_league_trains_resumes_and_plays_an_old_checkpoint(tmp_path, cli):
    config = SMALL | {"env_config": {"agents": 2, "size": 3}, "snapshot_interval": 64}
    config |= {"num_envs_per_env_runner": 8, "train_batch_size": 64}
    config |= {"num_epochs": 1, "minibatch_size": 64, "max_snapshots": 16}
    league = {"env": "errands", "run": "League", "config": config, "checkpoint_freq": 2}
    file = write_experiments(tmp_path, league=league)
    train = ("train", "-f", file, "--local-dir", tmp_path / "out", "--in-process", "--set")
    cli(*train, "stop.timesteps_total=192")
    early = newest_checkpoint(tmp_path)
    cli(*train, "stop.timesteps_total=256", "--resume")
    rows = results(tmp_path)
    snapshots = [row["learners"]["default_policy"]["snapshots"] for row in rows]
    assert len(snapshots) == 4
    assert snapshots == sorted(set(snapshots))
    assert set(rows[-1]["env_runners"]["agent_episode_returns_mean"]) == {"runner_0", "runner_1"}

    out = ("--json", tmp_path / "score.json", "--video-dir", tmp_path / "videos")
    played = cli("rollout", tmp_path / "out", "--opponent", early, "--episodes", 2, *out)
    assert "main@64" in played.stdout
    assert "Won " in played.stdout
    episodes = json.loads((tmp_path / "score.json").read_text())["episodes"]
    sides = [each["agent_returns"][f"runner_{side}"] for side, each in enumerate(episodes)]
    assert [each["return"] for each in episodes] == sides
    assert len(list((tmp_path / "videos").iterdir())) == 2


def test_an_agent_that_must_act_needs_a_legal_action():
    class Stuck(Shifts):
        stuck = "steady"

        def infos(self):
            infos = super().infos()
            size = self.action_space(self.stuck).n
            return infos | {self.stuck: {"action_mask": np.zeros(size)}} if self.time else infos

    class Gone(Stuck):
        stuck = "early"

    class Waiting(Stuck):
        stuck, agent_selection = "late", "steady"

    with pytest.raises(InputError, match="mask of steady allows no action"):
        loop_in(Stuck).sample(2)
    assert [loop_in(make).sample(4).game_steps for make in (Gone, Waiting)] == [8, 8]
