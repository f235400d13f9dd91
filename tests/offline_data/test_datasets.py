"""Recording play, and reading it back in either format."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pyarrow.ipc
import pytest
import torch
from gymnasium import spaces
from helpers import DATA, KIT, ROOT, SMALL_PPO, Loop, make_trial, save
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from recorded import random_play, write_d4rl, write_minari
from untrusted import Touch

from procgen_kit.api import Demonstrations
from procgen_kit.cli import collect as command
from procgen_kit.cli.rollout import OldFlags, rollout
from procgen_kit.datasets.minari_files import LONGEST_EPISODE
from procgen_kit.datasets.scores import normalized_score
from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.training.preflight import prepare

TINY = {"model": {"fcnet_hiddens": [4]}}


def checked(path, env="Pendulum-v1", **config):
    return prepare([make_trial(env, "BC", input=str(path), **TINY | config)], Machine(1, 0))[0]


def demonstrations(path, env="Pendulum-v1", **config):
    trial = make_trial(env, "BC", input=str(path), **config)
    game = trial.make_env([0])
    return Demonstrations(trial.config, trial.task(game.observation_space, game.action_space))


def collect(folder, env="CartPole-v1", episodes=3, noises=(0,), out="my set", **config):
    checkpoint = save(Loop(make_trial(env, **SMALL_PPO | config)), folder / f"{out} checkpoint")
    assert command.collect(checkpoint, episodes, folder / out, noises, 0, "{}") == 0
    return minari.MinariDataset(folder / out / "data")


def rows(**changes):
    """Row i observes i. A true end at 2, a time-out at 5, both at 7, and then unfinished rows."""
    number = np.arange(11)
    seen = number.repeat(3).reshape(-1, 3).astype(float)
    arrays = {"observations": seen, "actions": number[:, None] / 5, "rewards": number * 10.0}
    arrays |= {"terminals": np.isin(number, [2, 7]), "timeouts": np.isin(number, [5, 7])}
    return arrays | changes


def transitions(data):
    """By row: where it led, or None for a true end."""
    found = data.transitions(data.draw(1000), 1, 1)
    here, there = (found[key][:, 0] for key in ("observations", "next_observations"))
    np.testing.assert_allclose(found["rewards"], 10 * here)
    np.testing.assert_allclose(found["actions"][:, 0], here / 10, 1e-6)  # Pendulum's span ±2.
    return {a: b if on else None for a, b, on in zip(here, there, found["discounts"], strict=True)}


def test_d4rl_without_next_observations_drops_the_step_of_each_time_out(tmp_path):
    found = transitions(demonstrations(write_d4rl(tmp_path / "a.hdf5", **rows())))
    assert found == {0: 1, 1: 2, 2: None, 3: 4, 4: 5, 6: 7, 7: None, 8: 9, 9: 10}


@pytest.mark.parametrize("more", [{}, {"timeouts": None}])
def test_d4rl_with_next_observations_bootstraps_from_them(more, tmp_path):
    following = rows()["observations"] + 1
    following[[2, 5, 7, 8]] = 99  # Nothing else marks the break after row 8.
    file = write_d4rl(tmp_path / "a.H5", **rows(next_observations=following, **more))
    expected = {0: 1, 1: 2, 2: None, 3: 4, 4: 5, 5: 99, 6: 7, 7: None, 8: 99, 9: 10, 10: 11}
    assert transitions(demonstrations(file)) == expected


def test_d4rl_that_marks_no_time_outs_needs_the_horizon(tmp_path):
    file = write_d4rl(tmp_path / "a.hdf5", **rows(timeouts=None))
    with pytest.raises(InputError, match=r"Set config\.horizon"):
        checked(file)
    found = transitions(demonstrations(file, horizon=3))
    assert found == {0: 1, 1: 2, 2: None, 3: 4, 4: 5, 6: 7, 7: None, 8: 9, 9: 10}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (rows(terminals=None), "lacks terminals"),
        (rows(rewards=np.zeros(9)), "cut short"),
        ({name: array[:0] for name, array in rows().items()}, "is empty"),
        (rows(observations=np.zeros((11, 4))), r"observations have the shape \(4,\)"),
        (rows(observations=np.full((11, 3), np.nan)), "observations hold NaN"),
        (rows(actions=np.full((11, 1), 3.0)), "actions are float64 from 3 to 3"),
    ],
)
def test_a_faulty_d4rl_file_is_refused(arrays, message, tmp_path):
    with pytest.raises(InputError, match=message):
        checked(write_d4rl(tmp_path / "a.hdf5", **arrays))


def test_other_faults_are_refused_with_their_cause(tmp_path):
    def refused(path, message, env="Pendulum-v1"):
        with pytest.raises(InputError, match=f"config.input: .*{message}"):
            checked(path, env)

    refused(tmp_path / "absent", "no such data set")
    refused(tmp_path, "no Minari data set")
    refused(random_play("CartPole-v1"), r"observations are Box.*but the env's")
    file = Path(write_d4rl(tmp_path / "a.hdf5", **rows()))
    os.truncate(file, file.stat().st_size - 8)
    refused(file, "truncated")
    folder = shutil.copytree(random_play("Pendulum-v1"), tmp_path / "copy")
    os.truncate(next(folder.glob("data/4/*.arrow")), 500)
    refused(folder, "cut short")
    seen, acted = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (1,))
    refused(write_minari(tmp_path / "empty", [], seen, acted), "is empty")
    refused(write_minari(tmp_path / "narrow", [], seen, spaces.Box(-1, 1, (1,))), "actions are")
    newer = write_minari(tmp_path / "new", [], seen, acted, procgen_kit={"format_version": 2})
    refused(newer, "Upgrade")


def test_minaris_own_hdf5_is_read_by_its_id(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, folder = gymnasium.make("Pendulum-v1"), tmp_path / "group/swing-v0"
    folder.mkdir(parents=True)
    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space)
    arrays, ends = rows(), np.array([False, True])
    for first, is_true_end in ((0, True), (3, False)):
        steps = {key: arrays[key][first : first + 2] for key in ("actions", "rewards")}
        steps |= {"terminations": ends & is_true_end, "truncations": ends & (not is_true_end)}
        seen = arrays["observations"][first : first + 3]
        storage.update_episodes([EpisodeBuffer(observations=seen, **steps)])
    assert transitions(demonstrations("group/swing-v0")) == {0: 1, 1: None, 3: 4, 4: 5}


def test_the_first_format_is_read():
    episodes = list(demonstrations(DATA / "dataset_1", "CartPole-v1").trajectories())
    assert [(each.size, bool(each.truncated[-1])) for each in episodes] == [(3, True)] * 2


def test_a_large_data_set_streams_evenly_and_resumes(tmp_path):
    number = np.arange(400)
    arrays = {"observations": number.repeat(3).reshape(-1, 3), "actions": np.zeros((400, 1))}
    file = write_d4rl(
        tmp_path / "a.hdf5",
        **arrays,
        rewards=number,
        terminals=number % 10 == 9,
        timeouts=0 * number,
    )

    def drawn(data, times):
        rewards = [data.transitions(data.draw(20), 1, 1)["rewards"] for _ in range(times)]
        return np.concatenate(rewards).astype(int)

    data, other = (demonstrations(file, input_memory_gb=5e-6) for _ in range(2))
    counts = np.bincount(drawn(data, 203) // 10, minlength=40)
    assert data._storage.capacity < 70
    assert 60 < counts.min() < counts.max() < 140
    other.load_state_dict(data.state_dict())
    assert (drawn(other, 30) == drawn(data, 30)).all()


def test_a_recording_replays_in_the_env_and_minari_loads_it(tmp_path):
    data = collect(tmp_path, episodes=5, noises=[0, 0.5], horizon=15)
    assert (data.total_episodes, data.spec.dataset_id) == (5, "my-set-v0")
    env = gymnasium.make("CartPole-v1").unwrapped
    for episode in data:
        env.reset()
        for step, action in enumerate(episode.actions):  # The noisy action is the one recorded.
            env.state = episode.observations[step].astype(float)
            seen, _, is_over, *_ = env.step(int(action))
            np.testing.assert_allclose(seen, episode.observations[step + 1], atol=1e-4)
            assert is_over == episode.terminations[step]
        assert episode.truncations.tolist() == [False] * step + [not is_over]
    assert {bool(episode.terminations[-1]) for episode in data} == {True, False}


def test_episodes_take_the_noise_levels_in_turn(tmp_path):
    first, second = collect(tmp_path, "Pendulum-v1", 2, [0, 0.25], explore=False)
    assert first.actions.std() < 0.05
    assert second.actions.std() == pytest.approx(0.5, abs=0.08)


def test_frames_stay_exact_and_uint8_and_a_stack_is_held_once(tmp_path):
    model = {"conv_filters": [[2, 16, 16]]}
    (episode,) = collect(tmp_path, "stacked_procgen_env", 1, horizon=9, model=model)
    data = demonstrations(tmp_path / "my set", "stacked_procgen_env")
    slots = data.draw(50)
    seen = data.transitions(slots, 1, 1)["next_observations"]
    assert seen.dtype == episode.observations.dtype == np.uint8
    assert (seen == episode.observations[slots + 1]).all()
    assert data._storage.observations.shape[1:] == (64, 64, 3)
    trial = checked(tmp_path / "my set", "stacked_procgen_env", model=model)
    assert trial.config.reference_returns == (5, 10)
    config = {"env_config": {"env_name": "bigfish"}, "model": model}
    trial = checked(tmp_path / "my set", "stacked_procgen_env", **config)
    assert "recorded in coinrun" in trial.notices[-1]
    assert trial.config.reference_returns is None


def test_minari_lists_and_loads_a_collection_by_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    config = SMALL_PPO | {"model": {"conv_filters": [[2, 16, 16]]}, "horizon": 4}
    checkpoint = save(Loop(make_trial("procgen_env_wrapper", **config)), tmp_path / "checkpoint_1")
    with pytest.raises(InputError, match=r"--out: .*Use .*root/games/my-set-v0"):
        command.collect(checkpoint, 1, tmp_path / "root/games/my set", [0], 0, "{}")
    command.collect(checkpoint, 1, tmp_path / "root/games/coinrun-v2", [0], 0, "{}")
    assert list(minari.list_local_datasets()) == ["games/coinrun-v2"]
    data = minari.load_dataset("games/coinrun-v2")
    assert (data.spec.namespace, data.spec.version) == ("games", 2)
    assert data[0].actions.dtype == data.action_space.dtype == np.int64
    assert data[0].observations[0] in data.observation_space
    (batch,) = demonstrations("games/coinrun-v2", "procgen_env_wrapper").trajectories()
    assert batch.actions.flatten().tolist() == data[0].actions.tolist()


@pytest.mark.parametrize("data_format", ["arrow", "hdf5"])
def test_frames_come_back_exact_or_are_refused(data_format, tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)

    def stored(name, jpeg, says_which=True):
        both = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(15)
        storage = MinariStorage.new(tmp_path / name, *both, None, data_format, jpeg_encoding=jpeg)
        steps = {"actions": np.ones(2, int), "rewards": np.ones(2)}
        steps |= {"terminations": np.array([False, True]), "truncations": np.zeros(2, bool)}
        storage.update_episodes([EpisodeBuffer(observations=frames, **steps)])
        if not says_which:  # As older versions of Minari wrote it.
            metadata = MinariStorage.read_raw_metadata(tmp_path / name)
            del metadata["jpeg_encoding"]
            (tmp_path / name / "metadata.json").write_text(json.dumps(metadata))
        return tmp_path / name

    def read(path, **config):
        (batch,) = demonstrations(path, "procgen_env_wrapper", **config).trajectories()
        return batch.observations[:2, 0].numpy()

    assert (read(stored("exact", False)) == frames[:2]).all()
    assert (read(stored("old exact", False, says_which=False)) == frames[:2]).all()
    for path in (stored("jpeg", True), stored("old jpeg", True, says_which=False)):
        with pytest.raises(InputError, match="stored as JPEG"):
            read(path)
        assert (read(path, allow_jpeg_input=True) != frames[:2]).any()


def test_a_data_set_runs_no_code(tmp_path):
    from ray.data.extensions import ArrowPythonObjectArray

    folder = shutil.copytree(DATA / "dataset_1", tmp_path / "sent")
    table = pyarrow.ipc.open_file((file := folder / "data/1/part-0.arrow").read_bytes()).read_all()
    objects = ArrowPythonObjectArray.from_objects([Touch(tmp_path / "ran")] * len(table))
    table = table.set_column(table.schema.get_field_index("rewards"), "rewards", objects)
    with pyarrow.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(InputError, match="episode 1 holds Python objects"):
        demonstrations(folder, "CartPole-v1")
    assert not (tmp_path / "ran").exists()

    metadata = MinariStorage.read_raw_metadata(folder / "data")
    del metadata["action_space"]
    metadata["env_spec"] = gymnasium.spec("CartPole-v1").to_json()
    (folder / "data/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="declares no spaces"):
        demonstrations(folder, "CartPole-v1")


def test_dict_observations_come_back(tmp_path):
    (episode,) = collect(tmp_path, "bit_flip", 1)
    (batch,) = demonstrations(tmp_path / "my set", "bit_flip").trajectories()
    for name, part in episode.observations.items():
        assert torch.tensor(part[:-1]).equal(batch.observations[name][:-1, 0])


def test_the_longest_episode_comes_back_whole(tmp_path):
    steps = LONGEST_EPISODE
    seen = np.zeros((steps + 1, 3), np.float32)
    episode = Trajectory(seen, seen[1:, :1], np.ones(steps), False)
    both = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (1,))
    (batch,) = demonstrations(write_minari(tmp_path / "a", [episode], *both)).trajectories()
    assert batch.size == steps


def test_collect_overwrites_nothing_and_refuses_bad_noise(tmp_path):
    collect(tmp_path)
    shutil.rmtree(tmp_path / "my set checkpoint")
    with pytest.raises(InputError, match="not an empty folder"):
        collect(tmp_path, episodes=1)
    assert minari.MinariDataset(tmp_path / "my set/data").total_episodes == 3
    with pytest.raises(InputError, match="at most 1"):
        collect(tmp_path, noises=[2], out="other")
    assert not (tmp_path / "other").exists()


def test_a_killed_collection_keeps_its_finished_episodes(tmp_path):
    checkpoint = save(Loop(make_trial(**SMALL_PPO)), tmp_path / "checkpoint_1")
    arguments = ["collect", checkpoint.folder, "--episodes", "1000000", "--out", tmp_path / "a"]
    with subprocess.Popen([*KIT, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        is_under_way = any(line.startswith("Episode #20") for line in child.stdout)
        child.kill()
    assert is_under_way
    assert len(list(demonstrations(tmp_path / "a", "CartPole-v1").trajectories())) > 20


def test_an_interrupted_collection_says_so(tmp_path, monkeypatch, capsys):
    def add(writer, episode, add=command.MinariWriter.add):
        add(writer, episode)
        if writer.total_episodes == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(command.MinariWriter, "add", add)
    checkpoint = save(Loop(make_trial(**SMALL_PPO)), tmp_path / "checkpoint_1")
    assert command.collect(checkpoint, 1000, tmp_path / "a", [0], 0, "{}") == 130
    kept = minari.MinariDataset(tmp_path / "a/data").total_episodes
    assert 2 <= kept < 16
    assert f"{kept} episodes" in capsys.readouterr().out


def test_scores_are_normalised_where_reference_returns_are_known(tmp_path):
    def score(name, mean_return, **config):
        return normalized_score(
            checked(write_d4rl(tmp_path / name, **rows()), **config), mean_return
        )

    assert score("hopper_medium-v2.hdf5", 3234.3) == {"normalized_score": pytest.approx(100)}
    assert score("mine.hdf5", 1) == {}
    assert score("mine.hdf5", -1, reference_returns=[-2, 2]) == {"normalized_score": 25}

    checkpoint = save(Loop(checked(tmp_path / "hopper_medium-v2.hdf5")), tmp_path / "checkpoint_1")
    (tmp_path / "hopper_medium-v2.hdf5").unlink()  # Rollout needs no data.
    rollout(checkpoint, 1, 0, "{}", tmp_path / "out.json", None, OldFlags())
    summary = json.loads((tmp_path / "out.json").read_text())
    expected = (summary["mean_return"] + 20.272305) / 32.54572305
    assert summary["normalized_score"] == pytest.approx(expected)
