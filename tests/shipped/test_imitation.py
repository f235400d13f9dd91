"""The mechanisms of the algorithms that learn from demonstrations and their own play."""

import re

import h5py
import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL_PPO, Loop, make_trial, save, write
from recorded import random_play, write_d4rl

from procgen_kit.api import VectorWrapper, flatten_time, to_tensors
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout

MODEL = {"model": {"fcnet_hiddens": [16], "fcnet_activation": "relu"}}
OFF_POLICY = MODEL | {
    "num_envs_per_env_runner": 4,
    "train_batch_size": 32,
    "num_steps_sampled_before_learning_starts": 0,
    "replay_buffer_config": {"capacity": 200},
}
ON_POLICY = SMALL_PPO | MODEL | {"reward_lr": 0.02, "reward_batch_size": 32}
CONFIGS = {
    "SQIL": OFF_POLICY,
    "GAIL": ON_POLICY,
    "GCL": ON_POLICY,
    "TREX": ON_POLICY | {"reward_updates": 5},
    "DREX": ON_POLICY | {"reward_updates": 5, "clone_updates": 5, "ranking_timesteps": 256},
}


def pendulum_file(folder, actions=1.5, rewards=None):
    """40 episodes of 10 steps. Unless told otherwise, a step earns its first observation."""
    generator, number = np.random.default_rng(0), np.arange(400)
    seen = generator.uniform(-0.5, 0.5, (400, 3)) + generator.uniform(-0.5, 0.5, (40, 3)).repeat(
        10, 0
    )
    arrays = {"observations": seen, "actions": np.full((400, 1), actions)}
    arrays |= {"rewards": seen[:, 0] if rewards is None else rewards}
    return write_d4rl(folder / "a.h5", **arrays, terminals=number % 10 == 9, timeouts=0 * number)


def loop_of(run, file, env="Pendulum-v1", **config):
    return Loop(make_trial(env, run, input=file, **CONFIGS.get(run, OFF_POLICY) | config))


class Corrupted(VectorWrapper):
    def step(self, actions, rows):
        return self.env.step(actions, rows)._replace(rewards=np.full(len(rows), np.nan))


@pytest.mark.parametrize("run", CONFIGS)
def test_the_envs_reward_is_reported_and_never_learnt_from(run, tmp_path):
    file = pendulum_file(tmp_path)
    trial = make_trial("Pendulum-v1", run, input=file, horizon=3, **CONFIGS[run])
    clean = Loop(trial)
    before = torch.nn.utils.parameters_to_vector(p.flatten() for p in clean.policy.parameters())
    clean.train(4)
    with h5py.File(file, "r+") as data:  # TREX may know the order of the returns, and no more.
        data["rewards"][:] = 7 * data["rewards"][:] + 3 if run == "TREX" else -np.arange(400)
    corrupted = Loop(trial, Corrupted(trial.make_env(list(range(trial.config.num_envs)))))
    corrupted.train(4)
    after = torch.nn.utils.parameters_to_vector(p.flatten() for p in clean.policy.parameters())
    assert not after.equal(before)
    torch.testing.assert_close(
        corrupted.policy.state_dict(), clean.policy.state_dict(), atol=0, rtol=0
    )
    assert corrupted.mean_return() == clean.mean_return() < 0


def test_dqfd_prefers_the_demonstrated_actions_before_it_has_played(tmp_path):
    seen, ends = np.random.default_rng(0).normal(size=(64, 4)), np.ones(64)
    arrays = {"observations": seen, "actions": seen[:, 0] > 0, "rewards": 0 * ends}
    file = write_d4rl(tmp_path / "a.h5", **arrays, terminals=ends, timeouts=0 * ends)
    config = {"pretraining_updates": 60, "lr": 0.01, "num_steps_sampled_before_learning_starts": 99}
    loop = loop_of("DQfD", file, "CartPole-v1", **config)
    loop.train()
    chosen = loop.policy(torch.tensor(seen).float()).argmax(1).numpy()
    assert (chosen == arrays["actions"]).mean() > 0.95


def test_play_never_evicts_a_demonstration():
    loop = loop_of("DQfD", random_play("CartPole-v1"), "CartPole-v1", pretraining_updates=0)
    replay = loop.algorithm.replay
    loop.train(40)
    assert replay.added > 3 * 200
    data = replay.transitions(replay.draw(20_000), 1, 1)
    recorded = [each.observations[:-1, 0] for each in replay.demonstrations.trajectories()]
    drawn = data["observations"][data["is_demonstration"]]
    assert set(map(bytes, drawn)) == set(map(bytes, torch.cat(recorded).numpy()))


@pytest.mark.parametrize("ratio", [0, 1 / 16, 0.5, 1])
def test_r2d3_draws_demonstrated_sequences_at_its_ratio(ratio):
    config = {"sequence_length": 4, "burn_in": 2, "memory_size": 4, "demo_ratio": ratio}
    loop = loop_of("R2D3", random_play("CartPole-v1"), "CartPole-v1", **config)
    loop.train(4)
    replay = loop.algorithm.replay
    data = loop.algorithm.read(replay.draw(4000))
    recorded = [each.observations[:-1, 0] for each in replay.demonstrations.trajectories()]
    known = set(map(bytes, torch.cat(recorded).numpy()))
    is_known = np.array([bytes(first) in known for first in data["observations"][:, 2]])
    assert is_known.mean() == pytest.approx(ratio, abs=0.025)
    assert (is_known == data["is_demonstration"][:, 0]).all()
    if ratio:
        assert len(set(replay.demonstrations._sampler._levels[0])) > 2  # Priorities of its own.


def test_sqil_pays_1_for_demonstrations_and_0_for_its_own_steps(tmp_path):
    loop = loop_of("SQIL", pendulum_file(tmp_path))
    loop.train(5)
    data = loop.algorithm.read(loop.algorithm.replay.draw(1000))
    assert (data["rewards"] == (data["actions"][:, 0] == 0.75)).all()
    assert data["rewards"].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("run", "sign"), [("GAIL", 1), ("GCL", -1)])
@pytest.mark.parametrize("action", [-0.75, 0.75])
def test_the_learnt_reward_favours_what_was_demonstrated(run, sign, action, tmp_path):
    loop = loop_of(run, pendulum_file(tmp_path, 2 * action), lr=0.01, gamma=0, num_epochs=2)
    loop.train(5)
    seen = flatten_time(loop.sample().batch.observations)
    same, opposite = (
        loop.algorithm.reward_model.network({"observations": seen, "actions": a.expand(len(seen))})
        for a in torch.tensor([action, -action])
    )
    assert (sign * (same - opposite)).mean() > 0.5
    assert (loop.policy(seen)[0][:, 0].mean() * action) > 0.05


def test_trex_ranks_held_out_trajectories(tmp_path):
    loop = loop_of("TREX", pendulum_file(tmp_path), reward_updates=80, held_out=0.4)
    assert loop.train()["ranking_accuracy"] > 0.9
    data = loop.algorithm.reward_model.demonstrations
    held_out = {float(each.extras["episode_returns"][0]) for each in data.trajectories(True)}
    drawn = set(data.transitions(data.draw(5000), 1, 1)["episode_returns"].tolist())
    assert (len(held_out), len(drawn), len(held_out & drawn)) == (16, 24, 0)
    with pytest.raises(InputError, match="cannot be ranked"):
        loop_of("TREX", pendulum_file(tmp_path, rewards=np.ones(400)))


@pytest.mark.parametrize("action", [-0.9, 0.9])
def test_drex_clones_and_then_pays_for_play_with_less_noise(action, tmp_path):
    config = {"clone_updates": 100, "clone_lr": 0.05, "reward_updates": 40, "segment_length": 4}
    file = pendulum_file(tmp_path, 2 * action, np.zeros(400))
    loop = loop_of("DREX", file, reward_uses_actions=True, noise_levels=[0, 1], **config)
    first = {name: weight.clone() for name, weight in loop.policy.state_dict().items()}
    loop.train()
    halfway = Rollout.of(save(loop, tmp_path / "checkpoint_1"), {}, 1, 0)
    assert not halfway.policy.is_disturbed
    played = loop.sample().batch.actions
    assert (played[:, ::2].mean() * action) > 0.5 > 0.15 > played[:, 1::2].mean().abs()
    loop.train()
    torch.testing.assert_close(loop.policy.state_dict(), first)
    assert not loop.algorithm.replay.added
    batch = loop.sample().batch
    rewards = loop.algorithm.rewards_for(batch)
    along = (batch.actions[..., 0] * action).clamp(-1, 1)
    assert torch.corrcoef(torch.stack([rewards.flatten(), along.flatten()]))[0, 1] > 0.3


def test_the_manuals_reward_model_over_another_learner_trains(workspace, tmp_path):
    page = (ROOT / "docs/algorithms/imitation.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    write(workspace / "algorithms/soft_trex.py", code)
    loop = loop_of("SoftTREX", pendulum_file(tmp_path), reward_updates=3)
    assert loop.train(2)["updates"] == 2
    replay = loop.algorithm.replay
    data = to_tensors(replay.transitions(replay.latest(12), 1, 1))
    torch.testing.assert_close(data["rewards"], loop.algorithm.reward_model.network(data))


def test_the_discriminator_normalises_both_kinds_of_step_together(tmp_path):
    model = loop_of("GAIL", pendulum_file(tmp_path)).algorithm.reward_model
    layer = torch.nn.BatchNorm1d(1)
    data = {"expert": torch.ones(4, 1), "policy": torch.zeros(4, 1)}
    assert model.loss(lambda seen: layer(seen)[:, 0], data)[1]["accuracy"] == 1
