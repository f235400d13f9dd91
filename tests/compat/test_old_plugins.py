"""Plug-ins, flags and paths from the 2020 kit. Loading them patches Ray, so they get a process."""

import json
import pickle
import shelve
import shutil

import pytest
from helpers import ROOT, kit, newest_checkpoint, results, write

from procgen_kit import use_workspace

ENV = """
    import gym
    from ray.tune import registry
    from envs.procgen_env_wrapper import ProcgenEnvWrapper

    class Thrice(gym.Wrapper):
        def step(self, action):
            for _ in range(3):
                observation, reward, done, info = self.env.step(action)
                if done:
                    break
            return observation, 1000.0, done, info

    class Half(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.observation_space = gym.spaces.Box(0, 255, (32, 32, 3), "uint8")

        def observation(self, observation):
            return observation[::2, ::2]

    registry.register_env("thrice", lambda config: Half(Thrice(ProcgenEnvWrapper(config))))
"""
MODEL = """
    import torch
    from ray.rllib.models import ModelCatalog
    from ray.rllib.models.torch.torch_modelv2 import TorchModelV2

    class Net(TorchModelV2, torch.nn.Module):
        def __init__(self, obs_space, action_space, num_outputs, model_config, name):
            TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
            torch.nn.Module.__init__(self)
            assert obs_space.shape == (32, 32, 1)
            self.conv = torch.nn.Conv2d(1, model_config["custom_options"]["width"], 16, 16)
            self.out = torch.nn.Linear(12, num_outputs + 1)

        def forward(self, input_dict, state, seq_lens):
            images = self.conv(input_dict["obs"].permute(0, 3, 1, 2).contiguous().float() / 255)
            self.outputs = self.out(images.view(len(images), -1))
            return self.outputs[:, 1:], state

        def value_function(self):
            return self.outputs[:, 0]

    ModelCatalog.register_custom_model("net", Net)
"""
PREPROCESSORS = """
    from ray.rllib.models.preprocessors import Preprocessor

    class Green(Preprocessor):
        def _init_shape(self, obs_space, options):
            return (32, 32, 1)

        def transform(self, observation):
            return observation[..., 1:2]

    CUSTOM_PREPROCESSORS = {"green": Green}
"""
CALLBACKS = """
    from ray.rllib.agents.callbacks import DefaultCallbacks
    from ray.rllib.env import BaseEnv
    from ray.rllib.evaluation import MultiAgentEpisode, RolloutWorker
    from ray.rllib.policy import Policy

    class CustomCallbacks(DefaultCallbacks):
        def on_episode_step(self, worker, base_env, episode, **kwargs):
            episode.user_data["level"] = episode.last_info_for()["level_seed"]

        def on_episode_end(self, worker, base_env, policies, episode, **kwargs):
            episode.custom_metrics["level"] = episode.user_data["level"]

        def on_postprocess_trajectory(self, worker, episode, **kwargs):
            pass

        def on_train_result(self, trainer, result, **kwargs):
            result["mine"] = 1
"""
CONFIG = {
    "env_config": {"env_name": "bossfight", "num_levels": 1, "start_level": 7},
    "num_workers": 1,
    "num_envs_per_worker": 4,
    "train_batch_size": 128,
    "num_sgd_iter": 1,
    "model": {
        "custom_model": "net",
        "custom_options": {"width": 3},
        "custom_preprocessor": "green",
    },
}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork")
    write(folder / "envs/thrice.py", ENV)
    write(folder / "models/net.py", MODEL)
    write(folder / "preprocessors/__init__.py", PREPROCESSORS)
    write(folder / "callbacks.py", CALLBACKS)
    write(
        folder / "models/in_tf.py", 'from gone import TFModelV2\nregister_custom_model("in_tf", 0)'
    )
    write(
        folder / "algorithms/old/mine.py",
        "from ray.rllib.agents.trainer_template import build_trainer",
    )
    write(
        folder / "algorithms/registry.py",
        """
        def _import():
            from .old.mine import Trainer
        CUSTOM_ALGORITHMS = {"custom/Mine": _import}
        """,
    )
    flags = ["--run", "PPO", "--env", "thrice", "--config", json.dumps(CONFIG)]
    flags += [
        "--stop",
        '{"timesteps_total": 1000}',
        "--experiment-name",
        "old",
        "--local-dir",
        "out",
    ]
    flags += [
        "--checkpoint-freq",
        1,
        "--keep-checkpoints-num",
        2,
        "--torch",
        "--ray-memory",
        5,
        "-v",
    ]
    return folder, kit("train", *flags, cwd=folder), flags


@pytest.mark.ray
def test_old_plug_ins_train_within_a_budget_of_game_steps(fork):
    folder, process, _ = fork
    rows = results(folder / "out/old")
    assert 300 < rows[0]["timesteps_total"] <= 3 * 128
    assert rows[-1]["timesteps_total"] == 1000
    assert rows[-1]["episode_reward_max"] < 20
    assert (rows[-1]["custom_metrics"]["level_mean"], rows[-1]["mine"]) == (7, 1)
    assert len(list(folder.glob("out/old/*/checkpoint_*"))) == 2
    assert "no longer have any effect: --torch, --ray-memory" in process.stderr


@pytest.mark.ray
def test_old_rollout_flags_and_path(fork):
    folder = fork[0]
    checkpoint = newest_checkpoint(folder / "out")
    number = int(checkpoint.name.split("_")[1])
    path = checkpoint.parent / f"checkpoint_{number}" / f"checkpoint-{number}"
    changes = {"num_workers": 0, "env_config": {"num_levels": 1}}
    flags = ["--run", "PPO", "--no-render", "--config", json.dumps(changes), "--json", "r.json"]

    kit("rollout", path, *flags, "--episodes", 2, "--out", "r.pkl", "--save-info", cwd=folder)
    report, episodes = (
        json.loads((folder / "r.json").read_text()),
        pickle.loads((folder / "r.pkl").read_bytes()),
    )
    assert [len(steps) for steps in episodes] == [-(-e["length"] // 3) for e in report["episodes"]]
    assert [step[4] for step in episodes[0]] == [False] * (len(episodes[0]) - 1) + [True]
    assert episodes[0][0][5]["level_seed"] == report["episodes"][0]["level_seed"] == 7
    assert report["normalized_return"] is not None

    more = ["--steps", 150, "--out", "shelf", "--use-shelve", "--track-progress", "--monitor"]
    kit("rollout", path, *flags, *more, cwd=folder)
    lengths = [e["length"] for e in json.loads((folder / "r.json").read_text())["episodes"]]
    assert sum(lengths[:-1]) < 150 <= sum(lengths)
    with shelve.open(str(folder / "shelf")) as shelf:
        assert shelf["num_episodes"] == len(lengths)
    assert any(folder.glob("videos/*.mp4"))


@pytest.mark.ray
def test_restore_carries_on_in_a_new_run(fork):
    folder, _, flags = fork
    more = [
        "--restore",
        "out/old",
        "--set",
        "stop.timesteps_total=1200",
        "--set",
        "config.num_workers=0",
    ]
    kit("train", *flags, *more, "--in-process", "--local-dir", "again", cwd=folder)
    (row,) = results(folder / "again")
    assert (row["timesteps_total"], row["timesteps_this_iter"]) == (1200, 200)


@pytest.mark.parametrize(
    ("flags", "anchor"),
    [
        (["--run", "custom/Mine"], "port-a-trainer"),
        (["--run", "PPO", "--set", "config.model.custom_model=in_tf"], "tensorflow-models"),
    ],
)
@pytest.mark.ray
def test_what_cannot_carry_over_points_to_a_port(fork, flags, anchor, cli):
    use_workspace(fork[0])
    process = cli("train", "--env", "procgen_env_wrapper", *flags, status=2)
    assert f"docs/migration.md#{anchor}" in process.stderr
    assert f"## {anchor.replace('-', ' ')}" in (ROOT / "docs/migration.md").read_text().lower()


LEGACY = ROOT.parent / "shared" / "legacy" / "workspace"


@pytest.mark.skipif(not LEGACY.is_dir(), reason="the old workspace is not in this repository")
def test_the_old_workspace_runs_unedited(tmp_path, cli):
    cli("init", tmp_path)
    shutil.copytree(LEGACY, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    here = ["--in-process", "--set", "config.num_workers=0", "--local-dir", "out"]
    kit("train", "-f", "experiments/old-style.yaml", *here, cwd=tmp_path)
    assert results(tmp_path / "out")[-1]["timesteps_total"] == 4096
    assert "Episode #4" in kit("rollout", "out", cwd=tmp_path).stdout
