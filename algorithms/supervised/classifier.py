"""Supervised image classification."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from algorithms.offline.offline import OfflineOptions
from envs.images.folders import ImageFolderOptions, Images
from procgen_kit.api import (
    Batch,
    Categorical,
    Fraction,
    InputError,
    LearningAlgorithm,
    LearningConfig,
    Optimizer,
    Policy,
    Schedule,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    to_tensors,
)


class ClassifierConfig(OfflineOptions, LearningConfig):
    unavailable: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("gamma", "clip_rewards"), "it learns from labels"),
        "observation_filter": "the model scales the pixels",
        "preprocessor": "the training images would not pass through it",
    }

    lr: Schedule = 1e-3
    explore: bool = False
    label_smoothing: Fraction = 0
    """The share of each label that is spread over all classes."""
    min_crop_area: float = Field(1, gt=0, le=1)
    """Below 1, learn from random crops of at least this share of each image. ImageNet's is 0.08."""
    flip: bool = False
    """Mirror half of the training images."""


class LabelPolicy(Policy):
    def __init__(self, task: Task, classes: int) -> None:
        super().__init__()
        self.encoder, width = task.make_encoder()
        self.head, self.distribution = nn.Linear(width, classes), Categorical(classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(images))
        return logits

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        choose = self.distribution.sample if explore else self.distribution.mode
        return choose(self(observations)), {}


def accuracies(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return {"top1_accuracy": hits[:, 0].float().mean(), "top5_accuracy": hits.any(1).float().mean()}


@register_algorithm("Classifier")
class Classifier(LearningAlgorithm[ClassifierConfig, LabelPolicy]):
    """Supervised classification of the images of the env `image_folder`."""

    config_class: ClassVar[Any] = ClassifierConfig
    saved_attributes: ClassVar[tuple[str, ...]] = ("images_seen", "shuffle_seed")

    def __init__(self, config: ClassifierConfig, policy: LabelPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        options = ImageFolderOptions.parse(config.env_config, "config.env_config")
        self.training, self.validation = Images(options, "train"), Images(options, "val")
        self.optimizer = Optimizer(policy, config)
        self.images_seen, self.shuffle_seed = 0, int(torch.randint(2**62, ()))

    @classmethod
    def make_policy(cls, config: ClassifierConfig, task: Task) -> LabelPolicy:
        if not {"folder", "image_size"} <= config.env_config.keys():
            raise InputError("Classifier needs `env: image_folder`.")
        return LabelPolicy(task, int(task.action_space.n))  # type: ignore[attr-defined]

    def learn(self, batch: Batch) -> dict[str, float]:
        config, images = self.config, self.training
        for _ in range(config.updates_per_round):
            rows = images.dealt(self.shuffle_seed, self.images_seen, config.train_batch_size)
            generator = np.random.default_rng([self.shuffle_seed, self.images_seen, 1])
            pixels = images.augmented(rows, config.min_crop_area, config.flip, generator)
            self.optimizer.step(self.loss, to_tensors((pixels, images.labels[rows]), self.device))
            self.images_seen += len(rows)
        return self.optimizer.means() | {"epochs": self.images_seen / len(images)} | self.validate()

    @independent_samples
    def loss(self, policy: LabelPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        logits, smoothing = policy(data[0]), self.config.label_smoothing
        metrics = {f"train_{name}": share for name, share in accuracies(logits, data[1]).items()}
        return nn.functional.cross_entropy(logits, data[1], label_smoothing=smoothing), metrics

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the top-1 and top-5 accuracy over every image under val/."""
        images, size, sums = self.validation, self.config.train_batch_size, dict[str, float]()
        for first in range(0, len(images), size):
            rows = np.arange(first, min(first + size, len(images)))
            pixels, labels = to_tensors((images.centred(rows), images.labels[rows]), self.device)
            for name, share in accuracies(self.policy(pixels), labels).items():
                sums[name] = sums.get(name, 0) + round(float(share) * len(rows))
        return {name: hits / len(images) for name, hits in sums.items()}
