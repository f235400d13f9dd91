import json
import shutil

import imageio_ffmpeg
import pytest
import torch
from helpers import SMALL_PPO, Counting, Loop, kit, make_trial, save

from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError
from procgen_kit.evaluation.episodes import play_episodes
from procgen_kit.evaluation.periodic import Evaluator
from procgen_kit.evaluation.rollout import Rollout, summarize
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.sampling.player import Outcome


@pytest.fixture
def checkpoint(tmp_path):
    env_config = {"env_name": "starpilot", "num_levels": 50}
    loop = Loop(make_trial("stacked_procgen_env", env_config=env_config))
    return save(loop, tmp_path / "run" / "checkpoint_000001")


def test_short_episodes_are_not_favoured():
    """The first 10 episodes to finish would all be one step long."""
    loop = Loop(make_trial(run="RandomPolicy"), Counting([1, 100]))
    outcomes = list(play_episodes(loop.sampler.player, 10, VideoRecorder(loop.env, None, 0)))
    assert [outcome.length for outcome in outcomes] == [1, 100] + [1] * 8


def test_summary_normalises_the_mean_and_its_error():
    summary = summarize([Outcome(value, 1, None, {}) for value in (0, 10, 10, 10)], (5, 10))
    assert (summary["mean_return"], summary["mean_return_standard_error"]) == (7.5, 2.5)
    assert (summary["normalized_return"], summary["normalized_return_standard_error"]) == (0.5, 0.5)
    assert summarize([Outcome(1, 1, None, {})], None)["normalized_return"] is None


def test_a_moved_checkpoint_rolls_out_with_json_and_video(checkpoint, tmp_path):
    shutil.move(checkpoint.folder, tmp_path / "my best")
    (tmp_path / "my best" / "training_state.pt").unlink()
    arguments = ["--episodes", 3, "--seed", 1, "--json", "out/r.json", "--video-dir", "clips: 1"]
    process = kit("rollout", "my best", *arguments, cwd=tmp_path, env={"DISPLAY": ""})
    report = json.loads((tmp_path / "out/r.json").read_text())
    assert report["normalized_return"] == pytest.approx((report["mean_return"] - 2.5) / 61.5)
    assert len(report["episodes"]) == 3
    for number, episode in enumerate(report["episodes"]):
        line = f"Episode #{number}: reward: {episode['return']} steps: {episode['length']}\n"
        assert line in process.stdout
        assert episode["level_seed"] >= 50
        video = tmp_path / "clips: 1" / f"seed_1_episode_{number}.mp4"
        assert imageio_ffmpeg.count_frames_and_secs(str(video))[0] == episode["length"] + 1
    assert "Normalised return:" in process.stdout


def test_the_seed_decides_and_config_overrides(checkpoint):
    def play(seed, changes=None):
        return list(Rollout.of(checkpoint, changes or {}, 4, seed).play())

    assert play(1) == play(1) != play(2)
    assert all(outcome.level_seed >= 50 for outcome in play(1, {"env_config": {"num_levels": 0}}))
    with pytest.raises(InputError, match="'lr' cannot differ"):
        play(1, {"lr": 1})
    with pytest.raises(InputError, match="weights do not fit"):
        play(1, {"env_config": {"num_frames": 2}})


def test_rollout_applies_the_filter_and_evaluation_config(tmp_path):
    config = {"observation_filter": "MeanStdFilter", "evaluation_config": {"explore": False}}
    loop = Loop(make_trial(**SMALL_PPO, **config))
    loop.train()
    rollout = Rollout.of(save(loop, tmp_path / "checkpoint_1"), {}, 1, 0)
    seen = torch.randn(3, 4)
    torch.testing.assert_close(rollout.policy.cpu()(seen), loop.policy(seen))
    assert rollout.trial.config.explore is False


def test_a_checkpoint_that_asked_for_a_gpu_needs_none(tmp_path):
    loop = Loop(make_trial(**SMALL_PPO, num_gpus_per_learner=1))
    save(loop, tmp_path / "checkpoint_1")
    assert "Episode #4" in kit("rollout", tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout


def test_a_folder_gives_its_newest_valid_checkpoint(tmp_path):
    loop, warnings = Loop(make_trial(**SMALL_PPO)), []
    for name in ("old/checkpoint_50", "new/checkpoint_9", "new/checkpoint_10", "new/checkpoint_11"):
        save(loop, tmp_path / name)
    (tmp_path / "new/checkpoint_11/policy.safetensors").write_bytes(b"torn")
    assert find_checkpoint(tmp_path, warnings.append).folder == tmp_path / "new/checkpoint_10"
    assert "checkpoint_11" in warnings[0]
    with pytest.raises(InputError, match="checksum"):
        find_checkpoint(tmp_path / "new/checkpoint_11", warnings.append).weights()


def test_nothing_to_roll_out_is_bad_input(tmp_path, cli):
    assert "no valid checkpoint" in cli("rollout", tmp_path, status=2).stderr


def test_evaluation_plays_held_out_levels_and_leaves_training_undisturbed(monkeypatch):
    env_config = {"env_name": "bossfight", "num_levels": 2 * 10**9}
    trial = make_trial("procgen_env_wrapper", "RandomPolicy", env_config=env_config, seed=0)
    played, state = [], torch.get_rng_state()
    add = EpisodeWindow.add
    monkeypatch.setattr(
        EpisodeWindow, "add", lambda self, new: (played.extend(new), add(self, new))
    )
    section = Evaluator(trial).evaluate({}, {"training_iteration": 1, "episode_reward_mean": 5})
    assert len(played) == 10
    assert all(outcome.level_seed >= 2 * 10**9 for outcome in played)
    assert section["train_test_gap"] == 5 - section["episode_reward_mean"]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("command", [["rollout"], ["collect", "--out", "played"]])
def test_the_device_can_be_chosen(command, tmp_path, cli, monkeypatch):
    save(Loop(make_trial(**SMALL_PPO)), tmp_path / "checkpoint_1")
    monkeypatch.chdir(tmp_path)
    for module in ("cli.device", "evaluation.rollout"):  # A default on which nothing can be played.
        monkeypatch.setattr(f"procgen_kit.{module}.best_device", lambda: torch.device("meta"))
    arguments = *command, tmp_path / "checkpoint_1", "--episodes", 1, "--device"
    assert "--device: cannot use the device 'gpu'" in cli(*arguments, "gpu", status=2).stderr
    assert "Episode #0" in cli(*arguments, "cpu").stdout
