"""Deep Q-learning from demonstrations (Hester et al., 2018)."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from algorithms.imitation.mixed_replay import MixedReplay
from algorithms.q_learning.dqn import DQN, DQNConfig, QPolicy
from algorithms.q_learning.networks import of_actions
from procgen_kit.api import (
    Added,
    Batch,
    Demonstrations,
    Fraction,
    InputOptions,
    PrioritizedOptions,
    Replay,
    Schedule,
    Slots,
    Tree,
    independent_samples,
    register_algorithm,
    to_tensors,
)

NOT_ON_DEMONSTRATIONS = dict.fromkeys(
    ("normalize_rewards", "normalize_rewards_gamma", "curiosity", "hindsight"),
    "it would not reach the demonstrations",
)


class DQfDConfig(InputOptions, DQNConfig):
    unavailable: ClassVar[dict[str, str]] = NOT_ON_DEMONSTRATIONS | dict.fromkeys(
        ("num_atoms", "v_min", "v_max"), "the margin is between plain values"
    )

    n_step: PositiveInt = 10
    epsilon: Schedule = 0.01
    replay_buffer_config: PrioritizedOptions = PrioritizedOptions()
    demo_ratio: Fraction = 0.25
    """The chance that a sample is a demonstration."""
    pretraining_updates: NonNegativeInt = 1000
    """Gradient steps on demonstrations alone, after the first round."""
    margin: NonNegativeFloat = 0.8
    """How far a demonstrated action's value should lie above every other's."""
    margin_coeff: NonNegativeFloat = 1
    """The weight of that loss."""
    n_step_coeff: NonNegativeFloat = 1
    """The weight of the n-step loss, beside the one-step loss."""
    l2_coeff: Annotated[NonNegativeFloat, Added(before=0)] = 1e-5
    """The weight of the sum of the network's squared parameters."""


@register_algorithm("DQfD")
class DQfD(DQN[DQfDConfig]):
    """DQN that starts on demonstrations, keeps them, and values their actions above the rest."""

    config_class: ClassVar[Any] = DQfDConfig
    replay: MixedReplay

    def make_replay(self, frames: int) -> Replay:
        config, options = self.config, self.config.replay_buffer_config
        demonstrations = Demonstrations(config, self.task, options)
        return MixedReplay(demonstrations, config.demo_ratio, options, frames)

    def learn(self, batch: Batch) -> dict[str, float]:
        if self.updates < self.config.pretraining_updates:
            self.pretrain(batch.size)
        return super().learn(batch)

    def pretrain(self, round_size: int) -> None:
        """Take `pretraining_updates` gradient steps on the demonstrations alone."""
        config, replay = self.config, self.replay
        if not self.updates:
            replay.demonstrations.fit_filters(nn.ModuleList([self.policy, self.target]))
        # The target network follows after as many updates as it will during play.
        intensity = config.training_intensity
        steps_each = config.train_batch_size / intensity if intensity else round_size
        interval = max(1, round(config.target_network_update_freq / steps_each))
        while self.updates < config.pretraining_updates:
            slots = replay.draw_demonstrations(config.train_batch_size)
            data = self.read(slots) | {"weights": replay.weights(slots, 0)}
            if (errors := self.update(to_tensors(data, self.device))) is not None:
                replay.set_priorities(slots, errors.cpu().numpy())
            self.updates += 1
            if self.updates % interval == 0:
                self.follow_targets()

    def read(self, slots: Slots) -> dict[str, Tree]:
        data, one_step = super().read(slots), self.replay.transitions(slots, 1, self.config.gamma)
        data["actions"] = data["actions"].reshape(len(slots), -1)
        keys = "rewards", "discounts", "next_observations"
        return data | {"one_step": {key: one_step[key] for key in keys}}

    def targets(self, data: Tree) -> Tensor:
        """Return the one-step and the n-step target of each sample, `[batch, 2]`."""
        return torch.cat([super().targets(data["one_step"]), super().targets(data)], 1)

    @independent_samples
    def loss(self, policy: QPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config, outputs = self.config, policy.outputs(data["observations"])
        taken = of_actions(outputs, data["actions"])
        q, targets = torch.broadcast_tensors(taken, data["targets"][:, None])
        one_step, n_step = nn.functional.huber_loss(q, targets, reduction="none").mean(1).unbind(-1)

        is_other = 1 - nn.functional.one_hot(data["actions"], outputs.shape[-2])
        best = (policy.q_values(outputs) + config.margin * is_other).amax(-1)
        margin_loss = (best - taken[..., 0]).mean(1) * data["is_demonstration"]
        losses = one_step + config.n_step_coeff * n_step + config.margin_coeff * margin_loss
        l2_loss = sum(parameter.square().sum() for parameter in policy.parameters())
        return (data["weights"] * losses).mean() + config.l2_coeff * l2_loss, {
            "q_mean": taken.mean(),
            "margin_loss": margin_loss.mean(),
            "errors": (q - targets)[..., 0].abs().mean(1),
        }
