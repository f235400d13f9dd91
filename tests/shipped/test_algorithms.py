"""What every registered algorithm must do. A new one is tested here without being named."""

import math
import pickle

import pytest
import torch
from helpers import ROOT, Loop, make_trial, save, saved_and_loaded
from recorded import data_for

from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.loading.trials import load_trials
from procgen_kit.options import option_names, unavailable_keys
from procgen_kit.plugins import registry
from procgen_kit.seeding import set_random_state

SMALL = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 4,
    "rollout_fragment_length": 8,
    "train_batch_size": 32,
    "minibatch_size": 16,
    "num_epochs": 1,
    "model": {"fcnet_hiddens": [8]},
    "lr": [[0, 0.01], [5000, 0]],
    "observation_filter": "MeanStdFilter",
    "normalize_rewards": True,
    "normalize_values": True,
    "horizon": 12,
    "num_steps_sampled_before_learning_starts": 0,
    "replay_buffer_config": {"capacity": 160},
    "hiddens": [8],
    "memory_size": 8,
    "sequence_length": 4,
    "burn_in": 2,
    "aux_interval": 2,
    "aux_epochs": 1,
    "value_epochs": 1,
    "dynamics_hiddens": [8],
    "dynamics_updates": 2,
    "num_rollouts": 20,
    "training_intensity": 2,
    "pretraining_updates": 2,
    "updates_per_round": 2,
    "reward_updates": 2,
    "reward_batch_size": 4,
    "segment_length": 3,
    "clone_updates": 2,
    "noise_levels": [0, 1],
    "ranking_timesteps": 32,
    "demo_ratio": 0.5,
}
PIXELS = {"model": {"conv_filters": [[2, 16, 16]]}, "observation_filter": "NoFilter"}
ENVS = {
    "Pendulum-v1": ("DDPG", "TD3", "D4PG", "MBPO", "TD3BC"),
    "image_folder": ("Classifier",),
    "stop_on_target": ("PADDPG", "PDQN", "MPDQN", "HPPO", "HyAR"),
    "errands": ("MAPPO", "MASAC", "QMIX", "WQMIX", "SelfPlay", "League"),
    "stacked_procgen_env": ("DrAC", "UCB-DrAC"),
}
RUNS = sorted(registry.load_all("algorithms"))
CASES = [(run, next((e for e, runs in ENVS.items() if run in runs), "CartPole-v1")) for run in RUNS]
CASES += [(run, "Pendulum-v1") for run in ("SAC", "ACER", "PPG", "IMPALA", "OffPolicyPPO")]
CASES += [(run, "Pendulum-v1") for run in ("BC", "CQL", "SQIL", "GAIL", "GCL", "DREX")]
EXACTLY = {"atol": 0, "rtol": 0}


def small(run, env, **more):
    options = registry.require("algorithms", run).factory.config_class
    accepted = set(option_names(options)) - unavailable_keys(options).keys()
    config = SMALL | (PIXELS if "procgen" in env else {}) | data_for(run, env) | more
    if env == "errands":
        config = {"env_config": {"agents": 2, "size": 3}, "snapshot_interval": 32} | config
    if "max_snapshots" in accepted:
        config |= {"max_snapshots": 3, "observation_filter": "NoFilter"}
    if run == "DQfD":
        config |= {"n_step": 3}
    if "sequence_length" in accepted or run == "ACER":
        config |= {"train_batch_size": 4, "training_intensity": 1}
    return make_trial(env, run, **{key: value for key, value in config.items() if key in accepted})


def as_through_ray(value):
    """Its arrays arrive read-only."""
    buffers = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])


def check_resume(trial, folder):
    """Fails for state that the algorithm does not declare."""
    original = Loop(trial)
    original.train(5)
    batch = original.sample().batch
    snapshot = as_through_ray(saved_and_loaded(original, folder / "checkpoint_5"))
    # Episodes in flight are not restored.
    if scaler := getattr(original.algorithm, "_reward_scaler", None):
        scaler._returns = {}
    if hasattr(original.algorithm, "replay"):
        original.algorithm.replay._storage._newest, original.algorithm.episodic = {}, None
    expected = (
        original.algorithm._update(batch, original.timesteps) | original.algorithm.summarize()
    )

    restored = Loop(trial, seed=1)
    restored.policy.load_state_dict(snapshot.weights)
    restored.algorithm._restore(snapshot.state["algorithm"] | snapshot.buffers)
    set_random_state(snapshot.state["random"])
    found = restored.algorithm._update(batch, original.timesteps) | restored.algorithm.summarize()
    assert found == pytest.approx(expected, abs=0, rel=0, nan_ok=True)
    torch.testing.assert_close(
        restored.policy.state_dict(), original.policy.state_dict(), **EXACTLY
    )


@pytest.mark.parametrize(("run", "env"), CASES)
def test_it_learns_on_after_a_restore_exactly_as_without(run, env, tmp_path):
    check_resume(small(run, env), tmp_path)


@pytest.mark.parametrize(
    ("run", "env", "more"),
    [
        ("PPO", "CartPole-v1", {"curiosity": {"type": "icm"}, "weight_decay": 0.1}),
        ("DQN", "procgen_env_wrapper", {"curiosity": {"type": "rnd"}}),
        (
            "DQN",
            "bit_flip",
            {"hindsight": {}, "normalize_rewards": False, "batch_mode": "complete_episodes"},
        ),
        (
            "PPG",
            "CartPole-v1",
            {"model": {"fcnet_hiddens": [8], "use_lstm": True, "max_seq_len": 4}},
        ),
        ("MASAC", "errands", {"env_config": {"continuous": True}, "n_step": 3}),
        ("MAPPO", "errands", {"policies": "separate", "batch_mode": "complete_episodes"}),
        ("DREX", "CartPole-v1", {"ranking_timesteps": 160}),
        ("DQfD", "CartPole-v1", {"input_memory_gb": 2e-6}),
        ("IMPALA", "recall", {"model": {"fcnet_hiddens": [8], "use_lstm": True}}),
        ("PPG", "procgen_env_wrapper", {"level_replay": {}, "env_config": {"num_levels": 9}}),
    ],
)
def test_so_do_the_add_ons(run, env, more, tmp_path):
    check_resume(small(run, env, **more), tmp_path)


@pytest.mark.parametrize(("run", "env"), CASES)
def test_a_seed_decides_the_weights_and_the_checkpoint_rolls_out(run, env, tmp_path):
    def trained(seed):
        loop = Loop(small(run, env), seed=seed)
        before = {name: weight.clone() for name, weight in loop.policy.named_parameters()}
        loop.train(3)
        moved = [not weight.equal(before[name]) for name, weight in loop.policy.named_parameters()]
        assert any(moved) or not moved
        return loop

    first, again = trained(0), trained(0)
    torch.testing.assert_close(first.policy.state_dict(), again.policy.state_dict(), **EXACTLY)
    checkpoint = save(first, tmp_path / "checkpoint_1")
    played = [list(Rollout.of(checkpoint, {}, episodes=3, seed=0).play()) for _ in range(2)]
    assert played[0] == played[1]
    assert len(played[0]) == 3


@pytest.mark.parametrize("run", [r for r, env in CASES[: len(RUNS)] if env == "CartPole-v1"])
def test_those_for_discrete_actions_train_on_procgen(run):
    loop = Loop(small(run, "stacked_procgen_env"))
    assert all(value == value for key, value in loop.train(2).items() if key.endswith("loss"))
    assert loop.timesteps == 64


@pytest.mark.parametrize(
    ("run", "env", "more", "message"),
    [
        ("DQN", "Pendulum-v1", {}, "needs Discrete or MultiDiscrete"),
        ("TD3", "CartPole-v1", {}, "bounded Box"),
        ("PDQN", "Pendulum-v1", {}, "hybrid actions"),
        ("DQN", "CartPole-v1", {"hindsight": {}, "normalize_rewards": False}, "achieved_goal"),
        ("DQN", "CartPole-v1", {"model": {"use_lstm": True}}, "no memory"),
        ("PPO", "errands", {}, "has several agents"),
        ("MAPPO", "CartPole-v1", {}, "has one agent"),
        ("QMIX", "errands", {"env_config": {"continuous": True}}, "discrete actions"),
        ("League", "errands", {"env_config": {"agents": 3}}, "two agents"),
        ("MAPPO", "errands", {"policies": {"a": ["runner_0"]}}, "runner_1 should be in one"),
        ("MAPPO", "errands", {"policies": {"a": ["walker*"]}}, "names no agent"),
        ("DrAC", "CartPole-v1", {}, "images"),
        ("PPO", "procgen_env_wrapper", {"level_replay": {}}, "fixed set of levels"),
    ],
)
def test_what_does_not_suit_is_refused(run, env, more, message):
    with pytest.raises(InputError, match=message):
        Loop(small(run, env, **more))


def test_each_one_that_learns_has_an_experiment():
    files = ROOT.glob("experiments/*/*.yaml")
    shipped = {load_trials(file)[0].experiment.run for file in files}
    assert set(RUNS) - shipped == {"RandomPolicy", "custom/CustomRandomAgent"}


def steps_to_the_threshold(name, *overrides):
    """Infinite if the step limit comes first."""
    (trial,) = load_trials(next(ROOT.glob(f"experiments/*/{name}.yaml")), overrides)
    trial = fit(trial, Machine(1, 0))
    loop, window = Loop(trial), trial.config.metrics_num_episodes_for_smoothing
    while (
        len(loop.outcomes) < window or loop.mean_return(window) < trial.stop["episode_reward_mean"]
    ):
        if loop.timesteps >= trial.stop["timesteps_total"]:
            return math.inf
        loop.train()
    return loop.timesteps


@pytest.mark.parametrize(
    "name", ["impala-cartpole", "pdqn-stop-on-target", "r2d2-recall", "gtrxl-recall"]
)
def test_a_quick_experiment_reaches_its_threshold(name):
    assert steps_to_the_threshold(name) < math.inf


@pytest.mark.slow
def test_twenty_bits_are_solved_with_hindsight_and_not_without():
    steps = steps_to_the_threshold("dqn-her-bit-flip")
    assert steps < math.inf
    plain = (
        "config.hindsight=null",
        f"stop.timesteps_total={2 * steps}",
        "stop.episode_reward_mean=0.05",
    )
    assert steps_to_the_threshold("dqn-her-bit-flip", *plain) == math.inf


@pytest.mark.slow
def test_mbpo_needs_fewer_real_steps_than_sac():
    assert steps_to_the_threshold("mbpo-pendulum") < steps_to_the_threshold("sac-pendulum")
