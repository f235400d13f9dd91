"""Seeded draws of Gymnasium's spaces, each played by the kit's algorithms and by RLlib's."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import Counting, Loop, make_trial

from procgen_kit.api import EnvPoolEnvs, InputError, leaves, space_tree, take, tree_map
from procgen_kit.loading.from_python import trial_from_python
from procgen_kit.loading.stored import stored_trial
from procgen_kit.plugins import registry
from procgen_kit.sampling.actions import action_converter, action_reader

MOST = np.finfo(np.float32).max
VECTOR, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SHAPES = [(), (1,), (3,), (2, 3), (2, 1, 2)]
LENGTH = 4


def pick(random, options):
    return options[random.integers(len(options))]


def draw_box(random, is_bounded=False):
    shape = pick(random, SHAPES)
    dtype = pick(random, pick(random, [[np.float16, np.float32, np.float64], [*INTEGERS, bool]]))
    if dtype is bool:
        return spaces.Box(0, 1, shape, dtype)
    bounds = [(0, 1), (3, 90), *([] if np.dtype(dtype).kind == "u" else [(-100, -7)])]
    if np.dtype(dtype).kind == "f" and not is_bounded:
        bounds += [(-np.inf, np.inf), (5, np.inf), (-np.inf, -5)]
    each = [pick(random, bounds) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(side, dtype).reshape(shape) for side in zip(*each, strict=True))
    return spaces.Box(low, high, shape, dtype)


def draw_discrete(random):
    dtype = pick(random, INTEGERS)
    start = pick(random, [0, 3, 7 if np.dtype(dtype).kind == "u" else -2])
    return spaces.Discrete(random.integers(1, 5), start=start, dtype=dtype)


def draw_multi_discrete(random):
    shape, dtype = pick(random, SHAPES[1:]), pick(random, INTEGERS)
    start = random.integers(0 if np.dtype(dtype).kind == "u" else -3, 4, shape)
    return spaces.MultiDiscrete(random.integers(1, 4, shape), dtype, start=start)


def draw_array(random):
    return pick(
        random,
        [
            *(draw_box, draw_box, draw_discrete, draw_multi_discrete),
            lambda random: spaces.MultiBinary(pick(random, [3, (2, 2)])),
        ],
    )(random)


def draw_nest(random, depth=2):
    kind = random.integers(4) if depth else 0
    if kind < 2:
        return draw_array(random)
    parts = [draw_nest(random, depth - 1) for _ in range(random.integers(1, 4))]
    return spaces.Tuple(parts) if kind == 2 else spaces.Dict(list(zip("zam", parts, strict=False)))


def draw_bounded(random):
    return draw_box(random, is_bounded=True)


class Strict(gymnasium.Env):
    """Refuses an invalid action, and keeps what it gave and took."""

    def __init__(self, observed, actions, log):
        self.observation_space, self.action_space, self.log = copy.deepcopy(observed), actions, log

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps, self.seen = 0, self.observation_space.sample()
        return self.seen, {}

    def step(self, action):
        for leaf, part in zip(leaves(space_tree(self.action_space)), leaves(action), strict=True):
            if part.dtype != leaf.dtype or not leaf.contains(np.asarray(part)):
                raise InputError(f"invalid action {part!r} for {leaf}")
        self.log.append((self.seen, action))
        self.steps, self.seen = self.steps + 1, self.observation_space.sample()
        return self.seen, 1.0, False, self.steps == LENGTH, {}


def trial_of(make, run="PPO", **config):
    config = {"model": {"fcnet_hiddens": [4]}} | config
    if run == "RandomPolicy":
        del config["model"]
    trial, objects = trial_from_python({"env": make, "run": run, "config": config}, {}, 0)
    registry.define(objects)
    return trial


def as_stored(observation):
    """Doubles are the one thing that changes on the way: they become float32."""
    arrays = map(np.asarray, leaves(observation))
    return [(a.astype(np.float32) if a.dtype == np.float64 else a).tolist() for a in arrays]


ON_POLICY = {"train_batch_size": 8, "minibatch_size": 8, "num_epochs": 1}
OFF_POLICY = {"train_batch_size": 4, "num_steps_sampled_before_learning_starts": 4}
OFF_POLICY |= {"rollout_fragment_length": 8, "replay_buffer_config": {"capacity": 64}}
PATHS = {
    "plain": ("PPO", ON_POLICY, draw_array),
    "unnormalized": ("PPO", ON_POLICY | {"normalize_actions": False}, draw_array),
    "greedy": ("PPO", ON_POLICY | {"explore": False, "horizon": 3}, draw_array),
    "filter": ("PPO", ON_POLICY | {"observation_filter": "MeanStdFilter"}, draw_array),
    "episodes": ("PPO", ON_POLICY | {"batch_mode": "complete_episodes"}, draw_array),
    "rnd": ("PPO", ON_POLICY | {"curiosity": {"type": "rnd"}}, draw_array),
    "icm": ("PPO", ON_POLICY | {"curiosity": {"type": "icm"}}, draw_box),
    "lstm": (
        "PPO",
        ON_POLICY | {"model": {"fcnet_hiddens": [4], "use_lstm": True, "lstm_cell_size": 2}},
        draw_array,
    ),
    "dqn": ("DQN", OFF_POLICY | {"hiddens": [4]}, draw_discrete),
    "sac": ("SAC", OFF_POLICY, draw_bounded),
    "random": ("RandomPolicy", {"train_batch_size": 8}, draw_nest),
}


@pytest.mark.parametrize("path", PATHS)
def test_the_env_gets_valid_actions_and_the_learner_what_the_env_gave(path):
    run, config, draw_actions = PATHS[path]
    for seed in range(8):
        random, log = np.random.default_rng([seed, *path.encode()]), []
        arguments = draw_nest(random), draw_actions(random), log
        print(seed, arguments)
        loop = Loop(trial_of(lambda arguments=arguments: Strict(*arguments), run, **config))
        batch = loop.sample().batch
        assert len(log) == len(batch.rewards) >= 8
        for time, (seen, _) in enumerate(log):
            assert as_stored(take(batch.observations, (time, 0))) == as_stored(seen)
        loop.algorithm._update(batch, 0)
        metrics = loop.train()
        assert run == "RandomPolicy" or metrics
        assert all(weight.isfinite().all() for weight in loop.policy.parameters())


def test_an_env_in_a_process_gives_the_same_observations():
    for seed in range(4):
        random = np.random.default_rng(seed)
        arguments = draw_nest(random), draw_array(random), []

        def played(apart, arguments=arguments):
            trial = trial_of(lambda: Strict(*arguments), env_subprocesses=apart, **ON_POLICY)
            loop = Loop(trial)
            observations = loop.sample().batch.observations
            loop.env.close()
            return as_stored(observations)

        assert played(True) == played(False)


def test_recorded_actions_are_read_back_as_they_were_taken():
    config = make_trial().config
    for seed in range(30):
        space = draw_nest(np.random.default_rng(seed))
        space.seed(seed)
        taken = tree_map(lambda part: np.asarray(part)[None], space.sample())
        again = action_converter(space, config)(action_reader(space, config)(taken))
        for first, second in zip(leaves(taken), leaves(again), strict=True):
            assert first.dtype == second.dtype
            assert np.allclose(first.astype(float), second.astype(float), atol=1e-4)


def flattened(space, value):
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return np.ravel(value).astype(np.float32)
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    choices = np.ravel(value - space.start)
    return np.concatenate([np.arange(n) == at for n, at in zip(sizes, choices, strict=True)])


def rllib_episode(trial):
    from procgen_kit.rllib.stock_rollout import local_runner

    runner = local_runner(trial)
    with torch.no_grad():
        (episode,) = runner.sample(num_episodes=1, explore=True)
    runner.stop()
    return episode


@pytest.mark.parametrize(
    ("run", "config", "draw_actions"),
    [
        ("PPO", {}, draw_nest),
        ("PPO", {"normalize_actions": False, "clip_actions": True}, draw_array),
        ("PPO", {"model": {"custom_model": "mlp", "fcnet_hiddens": [4]}}, draw_array),
        ("DQN", {}, draw_discrete),
        ("SAC", {}, draw_bounded),
    ],
)
def test_rllib_gives_valid_actions_and_sees_what_the_env_gave(run, config, draw_actions):
    for seed in range(6):
        random, log = np.random.default_rng([seed, len(config), *run.encode()]), []
        observed, actions = draw_nest(random), draw_actions(random)
        print(seed, observed, actions)
        arguments = observed, actions, log
        trial = trial_of(lambda arguments=arguments: Strict(*arguments), f"rllib/{run}", **config)
        episode = rllib_episode(trial)
        assert len(episode) == LENGTH
        for time, (seen, _) in enumerate(log[:LENGTH]):
            theirs = episode.get_observations(time)
            if "model" in config:
                assert as_stored(theirs) == as_stored(seen)
            else:  # Flattened, in an order of RLlib's.
                ours = np.concatenate(leaves(tree_map(flattened, space_tree(observed), seen)))
                assert sorted(np.ravel(theirs)) == sorted(ours)


def test_rllibs_own_network_convolves_stacked_frames():
    log, stack = [], spaces.Box(0, 255, (2, 64, 64), np.uint8)
    episode = rllib_episode(trial_of(lambda: Strict(stack, CHOICE, log), "rllib/PPO", model={}))
    assert np.allclose(episode.get_observations(0), log[0][0].transpose(1, 2, 0) / 128 - 1)


def actions_taken(space, run):
    log = []
    trial = trial_of(lambda: Strict(VECTOR, space, log), run)
    torch.manual_seed(0)
    rllib_episode(trial) if run.startswith("rllib/") else Loop(trial).sample(LENGTH)
    return np.array([action for _, action in log])


@pytest.mark.parametrize("run", ["PPO", "rllib/PPO"])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "near"),
    [
        (-MOST, MOST, np.float32, 0),
        (-(2**31), 2**31 - 1, np.int32, 0),
        (50, MOST, np.float32, 51),
        (50, np.inf, np.float32, 51),
        (-np.inf, -50, np.float64, -51),
    ],
)
def test_actions_are_not_pinned_to_a_huge_or_lone_bound(run, low, high, dtype, near):
    actions = actions_taken(spaces.Box(low, high, (25,), dtype), run)
    assert np.abs(actions - near).max() < 10
    assert np.isin(actions, [low, high]).mean() < 0.35


def test_an_algorithm_that_needs_bounds_refuses_nominal_ones():
    with pytest.raises(InputError, match="bounded Box"):
        actions_taken(spaces.Box(-MOST, MOST, (1,)), "SAC")


def test_a_stored_policy_keeps_the_meaning_of_its_half_bounded_actions():
    stored = make_trial().to_dict()
    del stored["config"]["normalize_half_bounded_actions"]
    convert = action_converter(spaces.Box(0, np.inf, (1,)), stored_trial("test", stored).config)
    assert convert(np.float32([[2]])).item() == 2


class Gives(gymnasium.Env):
    action_space = CHOICE

    def __init__(self, space, observation, reward=1.0):
        self.observation_space, self.outcome = space, (observation, reward, np.array([True]))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return *self.outcome, False, {}


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    ("space", "observation", "reward", "message"),
    [
        (spaces.Box(0, 1, (2,), np.uint8), np.float32([0.9, 0.5]), 1, "float32, but .* says uint8"),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([256]), 1, "int64, but .* says uint8"),
        (VECTOR, np.float32([1]), 1, r"shape \(2,\), but has the shape \(1,\)"),
        (VECTOR, None, 1, "should be numeric"),
        (spaces.Discrete(2, start=1), 0, 1, "holds 0, outside its space"),
        (spaces.Dict(a=VECTOR), {"b": np.zeros(2)}, 1, r"keys \['a'\]"),
        (spaces.Tuple([CHOICE, VECTOR]), (0, 0.5), 1, r"observation\[1\] should have the shape"),
        (VECTOR, np.zeros(2), np.ones(2), "reward should be one number"),
    ],
)
def test_what_does_not_fit_is_refused(space, observation, reward, message, apart):
    loop = Loop(trial_of(lambda: Gives(space, observation, reward), env_subprocesses=apart))
    with pytest.raises(InputError, match=message):
        loop.sample(2)
    loop.env.close()


@pytest.mark.parametrize("reward", [np.array([2.0]), [2], np.array(2), torch.tensor([2.0])])
def test_what_loses_nothing_is_accepted(reward):
    space = spaces.Dict(a=VECTOR, b=spaces.Box(0, 9, (1,), np.uint8), c=CHOICE)
    observation = {"a": [[0.5, 7]], "b": 3.0, "c": np.array([1])}
    sample = Loop(trial_of(lambda: Gives(space, observation, reward))).sample(2)
    assert [outcome.total_reward for outcome in sample.outcomes] == [2, 2]


def test_a_vector_env_is_held_to_its_space_too():
    env = Counting([3])
    env.observation_space, env.count = spaces.Box(0, 9, (1,), np.uint8), np.zeros(1)
    env.reset = lambda rows: np.full((1, 1), 0.5)
    with pytest.raises(InputError, match="float64, but its space says uint8"):
        Loop(make_trial(), env).sample(2)


def test_dm_control_has_no_lower_bound():
    for part in EnvPoolEnvs("CartpoleSwingup-v1", {}, [0]).observation_space.values():
        assert (part.low == -np.inf).all()


def test_max_episode_steps_cuts_off_envpools_procgen_ids():
    trial = make_trial("CoinrunEasy-v0", "RandomPolicy", env_config={"max_episode_steps": 3})
    sample = Loop(trial).sample(7)
    assert [outcome.length for outcome in sample.outcomes] == [3, 3]
    assert sample.batch.truncated.sum() == 2
