"""The classifier's update is that of label-smoothed cross-entropy."""

import numpy as np
import torch
from helpers import Loop, make_trial
from PIL import Image
from recorded import write_images
from tiny_tasks import MODEL, assert_gradient, assert_metrics, learn, perturb, steps_of

CLASSES = 7


def classifier(folder, **config):
    options = {"folder": write_images(folder, CLASSES, each=1), "image_size": 8}
    config |= {"model": MODEL, "rollout_fragment_length": 1, "env_config": options}
    loop = Loop(make_trial("image_folder", "Classifier", **config))
    perturb(loop.policy, 3)
    return loop.algorithm, loop.sample().batch


def read(folder, split):
    files = sorted((folder / split).glob("*/*.png"))
    return torch.tensor(np.array([np.asarray(Image.open(file)) for file in files]))


def ranks(logits, labels):
    """Count the classes that score above the true one."""
    return (logits > logits[range(len(labels)), labels, None]).sum(1)


def test_the_gradient_and_the_accuracies_follow_from_the_images(tmp_path):
    config = {"train_batch_size": 5, "updates_per_round": 2, "label_smoothing": 0.2}
    algorithm, batch = classifier(tmp_path, **config)
    steps = steps_of(algorithm.optimizer, algorithm.policy)
    metrics = learn(algorithm, batch)

    images, dealt, train_ranks = read(tmp_path, "train"), [], []
    for step in steps:
        labels = (step.data[0][:, None] == images).flatten(2).all(2).nonzero()[:, 1]
        logits = step.module(images[labels])
        targets = 0.8 * torch.eye(CLASSES)[labels] + 0.2 / CLASSES
        assert_gradient(step, -(targets * logits.softmax(1).log()).sum(1).mean())
        dealt += labels.tolist()
        train_ranks += ranks(logits, labels).tolist()
    assert sorted(dealt[:CLASSES]) == list(range(CLASSES))
    images = read(tmp_path, "val")
    logits = algorithm.policy(images)
    val_ranks = ranks(logits, torch.arange(CLASSES)).numpy()
    for prefix, found in ("train_", np.array(train_ranks)), ("", val_ranks):
        expected = {f"{prefix}top{k}_accuracy": (found < k).mean() for k in (1, 5)}
        assert 0 < min(expected.values()) < max(expected.values()) < 1
        assert_metrics(metrics, **expected)
    assert_metrics(metrics, epochs=10 / CLASSES)
    assert algorithm.policy.act(images, False)[0].equal(logits.argmax(1))


def test_each_minibatch_gets_new_flips(tmp_path):
    algorithm, batch = classifier(tmp_path, train_batch_size=14, updates_per_round=2, flip=True)
    steps = steps_of(algorithm.optimizer, algorithm.policy)
    learn(algorithm, batch)
    images, flips = read(tmp_path, "train"), []
    for pixels, labels in (step.data for step in steps):
        flips.append((pixels != images[labels]).flatten(1).any(1))
        assert pixels[flips[-1]].equal(images[labels][flips[-1]].flip(2))
    assert not torch.equal(*flips)
