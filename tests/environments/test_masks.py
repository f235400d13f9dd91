"""Action masks, from each convention of giving them to each algorithm's update."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL_PPO, Counting, Loop, make_trial, save

import procgen_kit as pk
from procgen_kit.api import InputError, register_env, register_vector_env
from procgen_kit.environments.inspection import Inspection
from procgen_kit.environments.joint_env import JointEnv
from procgen_kit.environments.masks import MaskedSpace, flags_of_one
from procgen_kit.environments.python_envs import PythonEnvs
from procgen_kit.loading.stored import stored_trial
from procgen_kit.trees import take

VECTOR = spaces.Box(0, 1, (2,))
TINY = {"model": {"fcnet_hiddens": [8]}, "num_envs_per_env_runner": 4}
ON_POLICY = TINY | {"train_batch_size": 32}
PPO = ON_POLICY | {"minibatch_size": 16, "num_epochs": 1}
REPLAY = TINY | {"num_steps_sampled_before_learning_starts": 0, "train_batch_size": 8}
Q = REPLAY | {"hiddens": [8]}
MEMORY = Q | {"memory_size": 8, "sequence_length": 4, "burn_in": 1, "n_step": 1}
LSTM = {"model": {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}}


class Doors(gymnasium.Env):
    """Some of four doors are locked, and the last always is. Trying one is an error."""

    def __init__(self, way="info", is_stuck=False):
        self.way, self.is_stuck, self.action_space = way, is_stuck, spaces.Discrete(4, start=1)
        own = {"seen": VECTOR, "action_mask": spaces.MultiBinary(4)}
        self.observation_space = {
            "observation": spaces.Dict(own),
            "nested": spaces.Dict(inner=spaces.Dict(own)),
        }.get(way, VECTOR)
        if way == "method":
            self.action_masks = lambda: self.mask.tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(self.way != "late")

    def step(self, action):
        assert self.mask[action - 1], "a locked door"
        self.steps += 1
        seen, info = self.look(True)
        is_over = self.steps == 5
        if is_over or self.is_stuck:
            self.mask[:] = 0
        return seen, float(action), is_over and action == 1, is_over and action != 1, info

    def look(self, tells):
        self.mask = np.array([*self.np_random.permutation([1, 1, 0]), 0], np.int8)
        seen = self.np_random.random(2, np.float32)
        own = {"seen": seen, "action_mask": self.mask}
        info = {"action_mask": self.mask} if tells and self.way in ("info", "late") else {}
        return {"observation": own, "nested": {"inner": own}}.get(self.way, seen), info


def doors(run="PPO", way="info", top=None, is_stuck=False, **config):
    register_env("doors")(lambda _: Doors(way, is_stuck))
    return make_trial("doors", run, top=top, **config)


@pytest.mark.parametrize("way", ["observation", "nested", "info", "method"])
def test_each_convention_is_honoured(way):
    loop = Loop(doors(way=way, **PPO, observation_filter="MeanStdFilter"))
    assert loop.train(2)["entropy"] == pytest.approx(np.log(2), abs=0.01)
    Inspection(lambda seeds: PythonEnvs(lambda: Doors(way), seeds)).run()


@pytest.mark.parametrize("way", ["info", "method"])
def test_masks_leave_a_subprocess(way):
    loop = Loop(doors(way=way, **PPO | {"num_envs_per_env_runner": 2}, env_subprocesses=True))
    try:
        assert loop.train()["entropy"] == pytest.approx(np.log(2), abs=0.01)
    finally:
        loop.env.close()


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("PPO", PPO | LSTM),
        ("PPO", PPO | {"curiosity": {"type": "icm"}}),
        ("A2C", ON_POLICY),
        ("IMPALA", ON_POLICY | {"rollout_fragment_length": 8}),
        ("PPG", PPO | {"aux_interval": 1, "aux_epochs": 1}),
        ("IDAAC", PPO | {"value_epochs": 1}),
        ("OffPolicyPPO", REPLAY),
        ("ACER", REPLAY),
    ],
)
def test_policy_gradients_sample_and_learn_among_legal_actions(run, config):
    loop = Loop(doors(run, **config))
    metrics = loop.train(3)
    assert np.isfinite(list(metrics.values())).all()
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=0.02)
    assert max(metrics.get("kl", 0), metrics.get("aux_kl", 0)) < 0.02


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("DQN", Q),
        ("DQN", Q | {"double_q": False, "exploration": "multinomial"}),
        ("Rainbow", Q | {"num_atoms": 3}),
        ("APEX", Q | {"rollout_fragment_length": 4}),
        ("SQN", Q | {"random_timesteps": 16}),
        ("R2D2", MEMORY),
        ("NGU", MEMORY),
        ("GTrXL", MEMORY | {"context_length": 2, "num_layers": 1}),
    ],
)
def test_an_action_that_is_never_legal_enters_no_q_target(run, config):
    def loss_with(bias):
        loop = Loop(doors(run, **config, **({} if run == "SQN" else {"dueling": False})))
        for network in (loop.policy, loop.algorithm.target.module):
            for head in getattr(network, "heads", None) or [network.head]:
                head.advantages[-1].bias.data[-1] = bias
        batch = loop.sample(12).batch
        # With a mask that allows nothing, a time-out's last observation may value any action.
        batch.timeout_observations["action_mask"][:, 0] = True
        loop.algorithm._update(batch, 0)
        assert loop.algorithm.updates
        return loop.algorithm.summarize()["total_loss"]

    assert loss_with(100) == pytest.approx(loss_with(-100))


@pytest.mark.parametrize(("share", "rises"), [(0.9, False), (1.1, True)])
def test_sqn_scales_its_entropy_target_to_the_legal_actions(share, rises):
    # Two of four doors are open, and the first policy is nearly uniform over them.
    loop = Loop(doors("SQN", **Q, target_entropy=share * np.log(4), initial_alpha=10))
    loop.algorithm._update(loop.sample(12).batch, 0)
    assert loop.algorithm.updates
    assert (loop.policy.alpha().item() > 10) == rises


@pytest.mark.parametrize(("run", "config"), [("SQN", Q), ("R2D2", MEMORY)])
def test_a_time_out_may_allow_no_action(run, config):
    assert np.isfinite(list(Loop(doors(run, **config)).train(6).values())).all()


@pytest.mark.parametrize(("run", "config"), [("PPO", PPO), ("DQN", Q)])
@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], {(1, 0), (1, 2)}),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1]), {(1, 0), (1, 2)}),
        (spaces.MultiBinary(2), [0, 1, 1, 1], {(1, 0), (1, 1)}),
        (spaces.MultiBinary(3), [0, 1, 2], {(0, 1, 0), (0, 1, 1)}),
    ],
)
def test_each_component_of_an_action_is_masked(run, config, space, mask, allowed):
    def make(_, seeds):
        env = Counting([3] * len(seeds), space)
        env.action_masks = lambda: [flags_of_one(mask, space)] * len(seeds)
        return env

    register_vector_env("parts")(make)
    loop = Loop(make_trial("parts", run, **config))
    assert np.isfinite(loop.train()["total_loss"])
    assert set(map(tuple, loop.sample(8).batch.actions.flatten(0, 1).tolist())) == allowed


@pytest.mark.parametrize(("run", "config"), [("PPO", PPO), ("DQN", Q), ("R2D2", MEMORY)])
def test_an_agent_acts_inspects_and_is_evaluated_with_masks(run, config, tmp_path):
    agent = pk.load_agent(save(Loop(doors(run, **config)), tmp_path / "checkpoint_1").folder)
    seen = {"observations": np.zeros((4, 2)), "action_mask": np.eye(4, dtype=bool)}
    assert agent.act(seen).tolist() == [1, 2, 3, 4]
    found = agent.inspect(seen)
    legal = found.probabilities > 0 if run == "PPO" else np.isfinite(found.action_values)
    assert (legal == seen["action_mask"]).all()
    assert 5 <= pk.evaluate(agent, episodes=4, seed=0).mean_return <= 15
    with pytest.raises(InputError, match="allows no action"):
        agent.act(seen | {"action_mask": np.zeros((4, 4), bool)})
    with pytest.raises(InputError, match="dict with the keys"):
        agent.act(seen["observations"])


def test_faulty_masks_are_errors():
    with pytest.raises(InputError, match="allows no action, but its episode goes on"):
        Loop(doors(is_stuck=True, **PPO)).train()
    with pytest.raises(InputError, match="allows no action"):
        Inspection(lambda seeds: PythonEnvs(lambda: Doors(is_stuck=True), seeds)).run()
    late = doors(way="late", **PPO).make_env([0])
    late.reset(rows := np.arange(1))
    with pytest.raises(InputError, match="Return the mask from reset too"):
        late.step(late._envs[0].mask.argmax()[None] + 1, rows)
    with pytest.raises(InputError, match="should have 3 flags"):
        MaskedSpace(Doors("observation").observation_space, spaces.Discrete(3))
    env = doors().make_env([0])
    env.reset(rows)
    with pytest.raises(InputError, match="forbids the action 4"):
        env.step(np.array([4]), rows)


@pytest.mark.parametrize(("run", "config"), [("SAC", {}), ("GAIL", {"input": "data"})])
def test_an_algorithm_that_cannot_mask_is_refused_by_name(run, config):
    with pytest.raises(InputError, match=f"which {run} cannot honour"):
        doors(run, **config).make_env([0])
    unmasked = doors(run, top={"action_masks": False}, **config).make_env([0])
    assert unmasked.observation_space == VECTOR


@pytest.mark.parametrize("way", ["observation", "info"])
def test_an_experiment_from_before_masks_keeps_its_observations_and_network(way):
    trial = doors(way=way, **PPO)
    stored = {key: value for key, value in trial.to_dict().items() if key != "action_masks"}
    old, new = Loop(stored_trial("old", stored)), Loop(trial)
    assert type(old.env) is PythonEnvs
    new.policy.load_state_dict(old.policy.state_dict())
    seen = take(new.sample().batch.observations, 0)
    assert torch.equal(
        new.policy.values(seen), old.policy.values(new.env.observation_space.as_given(seen))
    )


def test_looking_for_masks_changes_nothing_in_an_env_without_them():
    class Counted(Doors):
        resets = 0

        def reset(self, **arguments):
            self.resets += 1
            _, info = super().reset(**arguments)
            return np.float32([np.random.rand() if is_global else self.resets, 0]), info

    def first_observations(wanted):
        env = make_trial("counted", top={"action_masks": wanted}).make_env([0, 1])
        np.random.seed(0)
        return [env.reset(np.arange(2)).tolist() for _ in range(2)]

    register_env("counted")(lambda _: Counted("none"))
    for is_global in (False, True):  # noqa: B007 - the env reads it
        assert first_observations(True) == first_observations(False)


def test_envpools_masks_are_honoured_and_its_two_player_games_refused():
    for name in ("Play2048-v1", "Game2048-v1"):
        loop = Loop(make_trial(name, **SMALL_PPO))
        batch = loop.sample().batch
        legal = batch.observations["action_mask"][:-1].bool()
        assert not legal.all()
        assert legal.gather(-1, batch.actions[..., None]).all()
    with pytest.raises(InputError, match="TicTacToe-v1 is a turn-based game for 2 players"):
        make_trial("TicTacToe-v1").make_env([0])


def test_a_pettingzoo_env_may_nest_a_mask_of_its_bits():
    class Switches:
        possible_agents = agents = ["a"]

        def observation_space(self, agent):
            return spaces.Dict(inner=spaces.Dict(action_mask=spaces.MultiDiscrete([3, 3])))

        def action_space(self, agent):
            return spaces.MultiBinary(2)

        def reset(self, seed):
            return {"a": {"inner": {"action_mask": np.array([1, 2])}}}, {}

    seen, _ = JointEnv(Switches()).reset()
    assert seen["action_masks"].tolist() == [[False, False, True, True]]


def test_masks_in_a_vector_envs_info_are_refused_unless_they_are_to_be_ignored():
    class Telling(Counting):
        def simulate(self, actions, rows):
            masks = np.ones((len(rows), 2), bool)
            return super().simulate(actions, rows)._replace(info={"action_mask": masks})

    with pytest.raises(InputError, match="is not read"):
        Inspection(lambda seeds: Telling([3] * len(seeds))).run()
    register_vector_env("telling")(lambda _, seeds: Telling([3] * len(seeds)))
    with pytest.raises(InputError, match="is not read"):
        Loop(make_trial("telling", **PPO)).sample(1)
    ignoring = make_trial("telling", top={"action_masks": False}, **PPO)
    assert Loop(ignoring).sample(1).game_steps == 4


def test_collect_refuses_noise_that_would_take_illegal_actions(tmp_path, cli):
    save(Loop(doors(**PPO)), tmp_path / "checkpoint_1")
    arguments = "collect", tmp_path, "--episodes", 1, "--out", tmp_path / "doors"
    assert "--noise" in cli(*arguments, "--noise", 1, status=2).stderr
    assert "1 episodes, 5 steps" in cli(*arguments).stdout.replace("\n", "")
