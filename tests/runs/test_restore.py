"""`restore` refuses settings under which a checkpoint would mean something else."""

import pytest
from commands import plan
from helpers import DATA, Loop, make_trial, write

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.errors import InputError
from procgen_kit.runs.result_files import read_results

SMALL = {"model": {"fcnet_hiddens": [8], "fcnet_activation": "tanh"}}
RELU = {"model": {"fcnet_hiddens": [8], "fcnet_activation": "relu"}}
REPLAY = {"replay_buffer_config": {"capacity": 1000}}


def restore(folder, env, run, then, now):
    loop = Loop(make_trial(env, run, **SMALL | then))
    algorithm = loop.algorithm
    state = {"algorithm": algorithm._state()}
    snapshot = Snapshot(loop.policy.state_dict(), state, algorithm._buffers())
    result = {"training_iteration": 1, "timesteps_total": 10}
    write_checkpoint(folder / "checkpoint_1", "test", loop.trial.to_dict(), result, snapshot)
    top = {"restore": str(folder / "checkpoint_1")}
    trial = make_trial(env, run, top=top, **SMALL | then | now)
    return plan(folder / "out", resume=False, trial=trial)


@pytest.mark.parametrize(
    ("env", "run", "then", "now", "key"),
    [
        ("Pendulum-v1", "SAC", REPLAY, RELU, "fcnet_activation"),
        ("Pendulum-v1", "SAC", REPLAY, {"twin_q": False}, "twin_q"),
        ("Pendulum-v1", "PPO", {}, {"normalize_actions": False}, "normalize_actions"),
        ("CartPole-v1", "PPO", {}, {"normalize_values": True}, "normalize_values"),
        ("CartPole-v1", "PPO", {"curiosity": {}}, {"curiosity": {"type": "icm"}}, "curiosity.type"),
        ("CartPole-v1", "C51", REPLAY, {"v_max": 77}, "v_max"),
        ("CartPole-v1", "DQN", REPLAY, {"replay_buffer_config": {"capacity": 2000}}, "capacity"),
    ],
)
def test_a_key_that_the_state_depends_on_is_refused(tmp_path, env, run, then, now, key):
    with pytest.raises(InputError, match=rf"(?s)weights do not fit.*{key}: was"):
        restore(tmp_path, env, run, then, now)
    assert not (tmp_path / "out").exists()


PLUG_IN = """
    import torch
    from algorithms.policy_gradient.ppo import PPO
    from procgen_kit.api import register_algorithm

    class Config(PPO.config_class):
        gain: float = 1
        critics: int = 1

    @register_algorithm("Own")
    class Own(PPO):
        config_class = Config

        def __init__(self, config, policy, device):
            super().__init__(config, policy, device)
            self.critics = torch.nn.Linear(1, config.critics)

        @classmethod
        def make_policy(cls, config, task):
            policy = super().make_policy(config, task)
            first = next(m for m in policy.modules() if isinstance(m, torch.nn.Linear))
            first.register_forward_pre_hook(lambda _, inputs: inputs[0] * config.gain)
            return policy
"""


@pytest.mark.parametrize(
    ("now", "cause"), [({"gain": 2}, "computes something else"), ({"critics": 2}, "size mismatch")]
)
def test_a_plug_ins_own_keys_are_judged_by_their_effect(workspace, now, cause):
    write(workspace / "algorithms/own.py", PLUG_IN)
    with pytest.raises(InputError, match=cause):
        restore(workspace, "CartPole-v1", "Own", {}, now)


@pytest.mark.parametrize(
    ("env", "run", "then"),
    [
        ("CartPole-v1", "PPO", {"model": {"use_lstm": True, "lstm_cell_size": 4}}),
        ("CartPole-v1", "Rainbow", REPLAY),
        ("Pendulum-v1", "SAC", REPLAY),
        ("errands", "MAPPO", {}),
    ],
)
def test_how_it_learns_may_change(tmp_path, env, run, then):
    now = {"lr": 0.01, "gamma": 0.5, "num_envs_per_env_runner": 2}
    restored = restore(tmp_path, env, run, then, now).run
    assert restored.resumes.folder == restored.folder / "checkpoint_000001"
    assert (restored.trial.config.lr, restored.trial.config.gamma) == (0.01, 0.5)


def test_a_checkpoint_of_release_1_brings_the_settings_that_its_weights_need(tmp_path):
    def trial(**config):
        top = {"restore": str(DATA / "format_1")}
        model = {"fcnet_hiddens": [8], "fcnet_activation": "tanh"}  # The default, spelled out.
        return make_trial(stop={"timesteps_total": 6000}, top=top, model=model, **config)

    with pytest.raises(InputError, match="observation_filter: was 'MeanStdFilter'"):
        plan(tmp_path, trial=trial(observation_filter="NoFilter"))
    first = plan(tmp_path, trial=trial())
    config = first.run.trial.config
    assert config.observation_filter == "MeanStdFilter"
    assert config.lr == trial().config.lr
    again = plan(tmp_path, trial=trial())
    assert (again.folder, again.run.trial.config) == (first.folder, config)
    assert not again.run.is_finished
    assert read_results(again.folder) == []
