"""Small data sets for the tests, made on the spot."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
from helpers import CPU, make_trial
from PIL import Image

from procgen_kit.datasets.minari_files import MinariWriter
from procgen_kit.datasets.recording import Recording
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.options import option_names
from procgen_kit.plugins import registry


@functools.cache
def scratch():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def random_play(env):
    """Episodes of several lengths, so that their returns differ."""
    episodes, trial = [], make_trial(env, "RandomPolicy")
    for horizon in (5, 9, 12):
        record = functools.partial(
            Recording, keep=episodes.append, noises=[0], horizon=horizon, seed=0
        )
        rollout = Rollout(trial, {}, 3, horizon, CPU, wrap=record)
        list(rollout.play())
    episodes[0].rewards[0] += 1
    spaces = rollout.env.observation_space, rollout.env.action_space
    return str(write_minari(scratch() / env, episodes, *spaces))


def write_minari(folder, episodes, observed, actions, **notes):
    folder.mkdir()
    writer = MinariWriter.begin(folder, observed, actions, notes)
    for episode in episodes:
        writer.add(episode)
    return folder


def write_d4rl(file, **arrays):
    with h5py.File(file, "w") as data:
        data.update({name: array for name, array in arrays.items() if array is not None})
    return str(file)


def write_images(folder, classes=3, each=4, size=8):
    """Noise, in which the row of the class's number is white."""
    generator = np.random.default_rng(0)
    for split, label, number in np.ndindex(2, classes, each):
        pixels = generator.integers(100, size=(size, size, 3), dtype=np.uint8)
        pixels[label] = 255
        file = folder / ("train", "val")[split] / f"class {label}" / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(file)
    return str(folder)


@functools.cache
def some_images():
    return write_images(scratch() / "images")


def data_for(run, env):
    """The keys of `config` that give this algorithm or env its data, if it needs any."""
    if env == "image_folder":
        return {"env_config": {"folder": some_images(), "image_size": 8}}
    plugin = registry.find("algorithms", run)
    reads = plugin and "input" in option_names(plugin.factory.config_class)
    return {"input": random_play(env)} if reads else {}
