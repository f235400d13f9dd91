"""Every algorithm on a device other than the CPU, which a stand-in provides."""

import io
import math
from typing import get_args

import pytest
import torch
from helpers import CPU, SMALL_PPO, Loop, experiment, make_trial, save
from ray import cloudpickle
from stand_in_device import DEVICE, StandInDevice, is_on_device
from test_algorithms import CASES, small

from algorithms.generalization.augmentations import Augmentation
from procgen_kit.checkpoints.checkpoint import Checkpoint, write_checkpoint
from procgen_kit.evaluation.agent import Agent
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.evaluation.scores import evaluate
from procgen_kit.grading.scoring import score
from procgen_kit.learning.transfer import moved
from procgen_kit.rllib.learner import RemoteLearners
from procgen_kit.training.trainer import Trainer

LSTM = {"fcnet_hiddens": [8], "use_lstm": True, "max_seq_len": 4}
ADD_ONS = [
    ("PPO", "CartPole-v1", {"curiosity": {"type": "icm"}, "muon": True, "kl_coeff": 0.2}),
    ("DrAC", "stacked_procgen_env", {"augmentations": list(get_args(Augmentation))}),
    ("PPO", "CartPole-v1", {"micro_batch_size": 8, "overlap_inference": True}),
    ("PPO", "procgen_env_wrapper", {"env_config": {"env_name": ["maze", "miner"]}}),
    ("PPG", "procgen_env_wrapper", {"level_replay": {}, "env_config": {"num_levels": 9}}),
    ("PPG", "CartPole-v1", {"model": LSTM}),
    ("IMPALA", "recall", {"model": LSTM}),
    ("DQN", "procgen_env_wrapper", {"curiosity": {"type": "rnd"}, "noisy": True, "num_atoms": 5}),
    (
        "DQN",
        "bit_flip",
        {"hindsight": {}, "normalize_rewards": False, "batch_mode": "complete_episodes"},
    ),
    ("MASAC", "errands", {"env_config": {"continuous": True}, "n_step": 3}),
    ("MAPPO", "errands", {"policies": "separate", "batch_mode": "complete_episodes"}),
]


@pytest.fixture(autouse=True)
def _second_device(monkeypatch):
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device=None: torch.get_rng_state())
    monkeypatch.setattr(
        torch.mps, "set_rng_state", lambda state, _=None: torch.set_rng_state(state)
    )
    with StandInDevice():
        yield


def as_without_a_gpu(value):
    """Send `value` to a process that cannot load a tensor of the device."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, each):
            assert not (torch.is_tensor(each) and is_on_device(each))

    Pickler(stream := io.BytesIO()).dump(value)
    return cloudpickle.loads(stream.getvalue())


def as_remote(loop):
    """The loop's learner behind `RemoteLearners`, with Ray's transport replaced."""

    class Reply:
        ok, learner = True, loop._learner

        def foreach_learner(self, function):
            self.value = as_without_a_gpu(function(self))
            return [self]

        def get(self):
            return self.value

    return RemoteLearners(Reply())


def saved_remotely(loop, folder):
    snapshot = as_remote(loop).call(lambda learner: learner.snapshot(with_buffers=True))
    write_checkpoint(folder / "checkpoint_1", "test", loop.trial.to_dict(), {}, snapshot)
    return Checkpoint.open(folder / "checkpoint_1")


def watch_devices(policy, seen, monkeypatch):
    act = type(policy).act
    monkeypatch.setattr(
        type(policy), "act", lambda self, x, *rest: seen.add(x.device) or act(self, x, *rest)
    )


def test_the_stand_in_refuses_what_a_gpu_refuses():
    here, there = torch.ones(2), torch.ones(2, device=DEVICE)
    for fault in (
        lambda: here + there,
        lambda: torch.cat([here, there[:1]]),
        lambda: here[there.long()],
        lambda: torch.nn.Linear(2, 2)(there),
        lambda: here.sum().add_(there.sum()),
        lambda: there.__setitem__(there > 0, here),
    ):
        with pytest.raises(RuntimeError, match="expected one device"):
            fault()
    with pytest.raises(TypeError, match="NumPy"):
        there.exp().numpy()
    assert (there[here.long()] * here.sum()).device == DEVICE
    assert there.cpu().device == here.to(DEVICE).to(here).device == here.device == CPU


@pytest.mark.parametrize(("run", "env", "more"), [(*case, {}) for case in CASES] + ADD_ONS)
def test_it_learns_saves_loads_and_plays(run, env, more, tmp_path):
    trial = small(run, env, **more)
    first = Loop(trial, device=DEVICE)
    first.train(3 if run in ("DREX", "PPG") else 2)  # These two have phases.
    as_without_a_gpu(first.sample(1))
    checkpoint = saved_remotely(first, tmp_path)
    snapshot = checkpoint.snapshot()
    snapshot.state.pop("on_device")  # As if it had been trained on a CPU so far.

    second = Loop(trial, device=DEVICE, seed=1)
    second._learner.restore(snapshot)
    second.timesteps = first.timesteps
    torch.testing.assert_close(second._learner.weights(), first._learner.weights(), atol=0, rtol=0)
    losses = [value for name, value in second.train().items() if name.endswith("loss")]
    assert all(map(math.isfinite, losses))
    assert losses or not list(second.policy.parameters())
    assert all(map(is_on_device, second.policy.state_dict().values()))
    assert len(list(Rollout.of(checkpoint, {"horizon": 2}, 1, 0, device=DEVICE).play())) == 1


def test_a_trainer_learns_and_evaluates_on_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    keys = SMALL_PPO | {"device": "mps", "evaluation_interval": 1, "evaluation_duration": 1}
    with Trainer(experiment(**keys)) as trainer:
        watch_devices(trainer.algorithm.policy, seen := set(), monkeypatch)
        assert trainer.step()["evaluation"]["episode_reward_mean"] > 0
    assert seen == {DEVICE}


def test_a_head_that_was_left_on_the_cpu_is_named():
    loop = Loop(small("IDAAC", "CartPole-v1"), device=DEVICE)
    loop.algorithm.discriminator.cpu()
    with pytest.raises(RuntimeError, match="`discriminator` has weights on the CPU"):
        loop.train()


def test_a_grade_plays_on_the_named_device(tmp_path, monkeypatch):
    loop, seen = (
        Loop(small("PPO", "procgen_env_wrapper", env_config={"env_name": "starpilot"})),
        set(),
    )
    watch_devices(loop.policy, seen, monkeypatch)
    score(save(loop, tmp_path / "checkpoint_1"), 1, "mps")
    assert seen == {DEVICE}


def test_saved_attributes_return_to_where_they_were(tmp_path):
    first, second = (Loop(make_trial(**SMALL_PPO), device=DEVICE) for _ in range(2))
    for loop in (first, second):
        loop.algorithm.saved_attributes += ("history", "counts")
    first.algorithm.history = [{"mean": torch.ones(2, device=DEVICE)}]
    first.algorithm.counts = [torch.ones(2)]
    second._learner.restore(saved_remotely(first, tmp_path).snapshot())
    assert second.algorithm.history[0]["mean"].device == DEVICE
    assert second.algorithm.counts[0].device == CPU


def test_moving_keeps_shared_tensors_shared_and_copies_no_array():
    layer, frames = torch.nn.Linear(2, 2).to(DEVICE), torch.zeros(9).numpy()
    copy, weight, same_frames = moved((layer, layer.weight, frames), CPU)
    assert (weight.device, layer.weight.device) == (CPU, DEVICE)
    assert weight is copy.weight
    assert isinstance(weight, torch.nn.Parameter)
    assert same_frames.ctypes.data == frames.ctypes.data


def test_evaluate_takes_a_device(monkeypatch):
    loop, seen = Loop(make_trial(**SMALL_PPO)), set()
    watch_devices(loop.policy, seen, monkeypatch)
    evaluate(Agent(loop.trial, loop.policy.state_dict()), 1, seed=0, device="mps")
    assert seen == {DEVICE}
