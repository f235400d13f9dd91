"""Phasic policy gradient (Cobbe et al., 2021)."""

from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from algorithms.generalization.augmentations import Augmentation, require_images
from algorithms.generalization.components import Augmenter
from algorithms.generalization.defaults import ClippedPPOConfig
from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import (
    ActorCritic,
    Batch,
    Optimizer,
    Schedule,
    Task,
    Tree,
    independent_samples,
    leaves,
    minibatch_indices,
    register_algorithm,
    take,
    tree_map,
)


class PPGConfig(ClippedPPOConfig):
    unavailable: ClassVar[dict[str, str]] = {
        "hl_gauss": "the auxiliary phase regresses values",
        "gvf": "auxiliary tasks belong to the auxiliary phase",
    }

    num_epochs: PositiveInt = 1
    aux_interval: PositiveInt = 32
    """Iterations between auxiliary phases, each of which goes over all their observations."""
    aux_epochs: PositiveInt = 6
    """Passes in each auxiliary phase."""
    aux_minibatch_size: PositiveInt | None = None
    """Null is `minibatch_size`."""
    aux_lr: Schedule | None = None
    """Null is `lr`."""
    aux_buffer_size: PositiveInt | None = None
    """To save memory: keep at most so many observations, a random share of each batch."""
    clone_coeff: NonNegativeFloat = 1
    """The weight of the KL that holds the policy still in the auxiliary phase."""
    aux_augmentations: list[Augmentation] = []
    """Applied to the frames of the auxiliary phase."""
    detach_critic: bool = True
    """With one network: keep the value's gradient out of it, except in the auxiliary phase."""


class PhasicPolicy(ActorCritic):
    """With two networks, the policy's has a value head of its own for the auxiliary phase."""

    def __init__(self, config: PPGConfig, task: Task) -> None:
        super().__init__(config, task, share_layers=False)
        self.detach_critic = config.detach_critic
        has_two = self.value_encoder is not None
        self.aux_head = nn.Linear(self.action_head.in_features, 1) if has_two else None

    def forward(self, observations: Tree) -> tuple[Tensor, Tensor]:
        if self.aux_head is not None or not self.detach_critic:
            return super().forward(observations)
        features = self.features(observations)
        return self.action_parameters(features, observations), self.value_head(features.detach())

    def auxiliary(self, observations: Tree) -> tuple[Tensor, list[Tensor]]:
        """Return the action parameters, and each value that the auxiliary phase fits."""
        features = self.features(observations)
        if self.aux_head is None:
            return self.action_parameters(features, observations), [self.value_head(features)]
        head = self.value_head
        own = head.mean + head.scale * self.aux_head(features).squeeze(-1)
        return self.action_parameters(features, observations), [own, self.values(observations)]


class AuxiliaryBuffer:
    """The samples for the next auxiliary phase, in main memory, with frames as `uint8`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self.arrays: Tree = None

    def add(self, data: Tree) -> None:
        count = min(len(leaves(data)[0]), self.capacity - self.size)
        rows = tree_map(lambda part: np.asarray(part[:count].cpu()), data)
        if self.arrays is None:
            self.arrays = tree_map(lambda a: np.zeros((self.capacity, *a.shape[1:]), a.dtype), rows)
        place = slice(self.size, self.size + count)
        tree_map(lambda array, part: array.__setitem__(place, part), self.arrays, rows)
        self.size += count

    def read(self, rows: Tensor, device: torch.device) -> Tree:
        return tree_map(lambda array: torch.from_numpy(array)[rows.cpu()].to(device), self.arrays)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": take(self.arrays, slice(self.size)) if self.size else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = 0
        if state["rows"] is not None:
            self.add(tree_map(torch.tensor, state["rows"]))


@register_algorithm("PPG")
class PPG(PPO):
    """PPO, with phases that distil the value into the policy's features. One network or two."""

    config: PPGConfig
    policy: PhasicPolicy
    config_class = PPGConfig
    saved_attributes = (*PPO.saved_attributes, "batches_kept")
    buffer_attributes = ("buffer",)

    def __init__(self, config: PPGConfig, policy: PhasicPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        if config.aux_augmentations:
            require_images(
                self.task.observation_space, "aux_augmentations", config.aux_augmentations
            )
        self.aux_optimizer = Optimizer(policy, config, config.aux_lr)
        envs = 1 if config.batch_mode == "complete_episodes" else config.num_envs
        self.length = min(policy.sequence_length, config.round_length(envs))
        self.quota = max(1, self.observations_kept(config) // config.aux_interval // self.length)
        self.buffer, self.batches_kept = AuxiliaryBuffer(self.quota * config.aux_interval), 0

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> PhasicPolicy:
        return PhasicPolicy(config, task)

    @classmethod
    def observations_kept(cls, config: Any) -> int:
        everything: int = config.aux_interval * config.train_batch_size
        return min(everything, config.aux_buffer_size or everything)

    def improve(self, batch: Batch, data: dict[str, Tree]) -> dict[str, float]:
        metrics = super().improve(batch, data)
        kept = {key: data[key] for key in ("observations", "targets")}
        if self.policy.memories and (length := data["targets"].shape[1]) > self.length:
            state = kept["observations"]["state"]
            kept = take(kept, (slice(None), slice(self.length)))
            kept["observations"]["state"] = state
        if not self.policy.memories or length >= self.length:  # The last batch may be cut short.
            if (count := len(data["targets"])) > self.quota:
                order = torch.cat(minibatch_indices(count, count, self.device))
                kept = take(kept, order[: self.quota])
            self.buffer.add(kept)
        self.batches_kept += 1
        if self.batches_kept >= self.config.aux_interval and self.buffer.size:
            metrics |= self.auxiliary_phase()
            self.buffer.size = self.batches_kept = 0
        return metrics

    def auxiliary_phase(self) -> dict[str, float]:
        """Fit the values to the buffer's targets, while a KL term holds the policy where it is."""
        config, policy, size = self.config, self.policy, self.buffer.size
        space = self.task.observation_space
        augmenter = Augmenter(config.aux_augmentations, config.augmentation_pad, space, policy)
        each = max(1, (config.aux_minibatch_size or config.minibatch_size) // self.length)
        with torch.no_grad():
            pieces = torch.arange(size).split(max(1, 128 // self.length))
            seen = (self.buffer.read(rows, self.device)["observations"] for rows in pieces)
            before = torch.cat(
                [policy.action_parameters(policy.features(each), each) for each in seen]
            )
        for _ in range(config.aux_epochs):
            for rows in minibatch_indices(size, each, self.device):
                data = self.buffer.read(rows, self.device) | {"action_parameters": before[rows]}
                data["observations"] = augmenter.augment(data["observations"])
                self.aux_optimizer.step(self.auxiliary_loss, data)
        return {f"aux_{name}": value for name, value in self.aux_optimizer.means().items()}

    @independent_samples
    def auxiliary_loss(self, policy: PhasicPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Return L^joint plus, with two networks, the value network's L^value."""
        parameters, values = policy.auxiliary(data["observations"])
        errors = (torch.stack(values) - data["targets"]) / policy.value_head.scale
        vf_loss = errors.square().sum(0).mean() / 2
        kl = policy.distribution.kl(data["action_parameters"], parameters).mean()
        return vf_loss + self.config.clone_coeff * kl, {"vf_loss": vf_loss, "kl": kl}
