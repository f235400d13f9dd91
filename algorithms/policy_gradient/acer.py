"""Actor-critic with experience replay (Wang et al., 2017)."""

from typing import Annotated, Any, Literal

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from algorithms.policy_gradient.off_policy_ppo import ReplayedPolicy, ReplayedPolicyConfig
from procgen_kit.api import (
    Batch,
    InputError,
    OffPolicyAlgorithm,
    Optimizer,
    Replay,
    Slots,
    Target,
    Task,
    Tree,
    over_time,
    register_algorithm,
    to_tensors,
    value_at,
)

_ACTIONS_FOR_THE_MEAN = 5


class ACERConfig(ReplayedPolicyConfig):
    train_batch_size: PositiveInt = 16
    """Sequences in each minibatch that is drawn from replay."""
    rollout_fragment_length: PositiveInt = 20
    """Steps that each env plays between rounds of learning, and the length of a sequence."""
    n_step: Literal[1] = 1
    tau: Annotated[float, Field(gt=0, le=1)] = 0.01
    """The share of the way that the average policy moves after each gradient step."""
    truncation: PositiveFloat = 10
    """Importance weights above this are cut, and a correction makes up for the bias."""
    trust_region: PositiveFloat | None = 1
    """The most that a sample's gradient may raise its KL from the average policy."""


class ACERPolicy(ReplayedPolicy):
    def __init__(self, config: ACERConfig, task: Task) -> None:
        super().__init__(config, task)
        space, width = task.action_space, self.network.action_head.in_features
        if not isinstance(space, spaces.Discrete | spaces.Box):
            raise InputError(f"ACER needs Discrete or Box actions, not {space}.")
        self.is_discrete, size = isinstance(space, spaces.Discrete), spaces.flatdim(space)
        hidden = nn.Linear(width + size, 64), nn.ReLU(), nn.Linear(64, 1)
        self.q_head = nn.Linear(width, size) if self.is_discrete else nn.Sequential(*hidden)

    def parts(self, observations: Tree) -> tuple[Tensor, Tensor]:
        """The action parameters, and the critic's features."""
        network = self.network
        features = network.features(observations)
        parameters = network.action_parameters(features)
        is_shared = network.value_encoder is None
        return parameters, features if is_shared else network.features(observations, critic=True)

    def dueling_q(self, features: Tensor, parameters: Tensor, *actions: Tensor) -> Tensor:
        """The stochastic dueling network: V, plus an advantage centred on sampled actions."""
        many = parameters.detach().expand(_ACTIONS_FOR_THE_MEAN, *parameters.shape)
        tried = torch.cat([torch.stack(actions), self.network.distribution.sample(many)])
        inputs = torch.cat([features.expand(len(tried), *features.shape), tried], -1)
        advantages = self.q_head(inputs).squeeze(-1)
        centred = advantages[: len(actions)] - advantages[len(actions) :].mean(0)
        values: Tensor = self.network.value_head(features) + centred
        return values


@torch.no_grad()
def retrace(data: Tree, q: Tensor, values: Tensor, traces: Tensor, gamma: float) -> Tensor:
    """Targets for Q (Munos et al., 2016), `[sequence, time]`. The last time only bootstraps."""
    targets, ahead = q.clone(), values[:, -1]
    for time in reversed(range(q.shape[1] - 1)):
        targets[:, time] = data["rewards"][:, time] + gamma * ahead * ~data["terminated"][:, time]
        corrected = traces[:, time] * (targets[:, time] - q[:, time])
        ahead = values[:, time] + torch.where(data["has_step"][:, time], corrected, 0)
    return targets


def within_trust_region(gradient: Tensor, kl_gradient: Tensor, limit: float) -> Tensor:
    """The nearest direction that raises the KL by at most `limit`, for each sample."""
    excess = ((gradient * kl_gradient).sum(-1) - limit) / (kl_gradient.square().sum(-1) + 1e-8)
    return gradient - excess.clamp(min=0)[..., None] * kl_gradient


@register_algorithm("ACER")
class ACER(OffPolicyAlgorithm[ACERConfig, ACERPolicy]):
    """Retrace, truncated importance weights with bias correction, and a trust region."""

    config_class = ACERConfig

    def __init__(self, config: ACERConfig, policy: ACERPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer, self.average = Optimizer(policy, config), Target(policy)

    @classmethod
    def make_policy(cls, config: ACERConfig, task: Task) -> ACERPolicy:
        return ACERPolicy(config, task)

    @property
    def steps_per_update(self) -> int:
        return self.config.train_batch_size * self.config.rollout_fragment_length

    def make_replay(self, frames: int) -> Replay:
        return Replay(self.config.replay_buffer_config, frames, self.config.rollout_fragment_length)

    def read(self, slots: Slots) -> dict[str, Tree]:
        return self.replay.sequences(slots, self.config.rollout_fragment_length + 1)

    def store(self, batch: Batch) -> Slots:
        """Also takes one step on the fresh batch, before any on replayed ones."""
        slots, ended = super().store(batch), batch.ended.cpu()
        if self.replay.added < self.config.num_steps_sampled_before_learning_starts:
            return slots
        is_first = torch.cat([ended[-1:], ended[:-1]])
        is_first[:: self.config.rollout_fragment_length] = True
        fresh = to_tensors(self.read(slots[is_first.numpy()]), self.device)
        self.update(fresh | {"weights": torch.ones_like(fresh["rewards"][:, 0])})
        self.updates += 1
        self.follow_targets()
        return slots

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        counts = data["has_step"].clone()
        counts[:, -1] = False
        shares = counts * data["weights"][:, None] / counts.float().mean()
        with torch.no_grad():
            average = over_time(self.average.module.parts, data["observations"])[0]
        return self.optimizer.step(self.loss, data | {"shares": shares, "average": average})

    def loss(self, policy: ACERPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config, distribution, shares = self.config, policy.network.distribution, data["shares"]
        parameters, features = over_time(policy.parts, data["observations"])
        # The trust region is taken in the distribution's parameters, so they are cut loose here.
        loose = parameters.detach().requires_grad_()
        terms = self.discrete_terms if policy.is_discrete else self.continuous_terms
        gain, errors = terms(policy, loose, features, data)
        entropy, kl = distribution.entropy(loose), distribution.kl(data["average"], loose)
        gain = gain + value_at(config.entropy_coeff, self.timesteps) * entropy
        (direction,) = torch.autograd.grad(gain.sum(), loose)
        if config.trust_region:
            (kl_gradient,) = torch.autograd.grad(kl.sum(), loose)
            direction = within_trust_region(direction, kl_gradient, config.trust_region)
        policy_loss = -(shares * (direction * parameters).sum(-1)).mean()
        vf_loss = (shares * errors).mean() / 2
        return policy_loss + config.vf_loss_coeff * vf_loss, {
            "vf_loss": vf_loss,
            "entropy": (shares * entropy).mean(),
            "kl": (shares * kl).mean(),
            "errors": (shares * errors).mean(1).sqrt(),
        }

    def discrete_terms(
        self, policy: ACERPolicy, logits: Tensor, features: Tensor, data: Tree
    ) -> Any:
        """Each step's gain for the policy, and its squared error for the critic."""
        most, taken = self.config.truncation, data["actions"][..., None]
        logs, all_q = logits.log_softmax(-1), policy.q_head(features)
        q = all_q.gather(-1, taken)[..., 0]
        with torch.no_grad():
            chances, ratios = logs.exp(), (logs - data["action_parameters"].log_softmax(-1)).exp()
            values, ratio = (chances * all_q).sum(-1), ratios.gather(-1, taken)[..., 0]
            targets = retrace(data, q, values, ratio.clamp(max=1), self.config.gamma)
            sampled = ratio.clamp(max=most) * (targets - values)
            correction = chances * (1 - most / ratios).clamp(min=0) * (all_q - values[..., None])
        gain = sampled * logs.gather(-1, taken)[..., 0] + (correction * logs).sum(-1)
        return gain, (q - targets).square()

    def continuous_terms(
        self, policy: ACERPolicy, parameters: Tensor, features: Tensor, data: Tree
    ) -> Any:
        config, distribution, taken = self.config, policy.network.distribution, data["actions"]
        other = distribution.sample(parameters.detach())
        logs, other_logs = (distribution.log_prob(parameters, each) for each in (taken, other))
        q, other_q = policy.dueling_q(features, parameters, taken, other)
        values = policy.network.value_head(features)
        with torch.no_grad():
            ratio = (logs - data["log_probs"]).clamp(max=20).exp()
            other_ratio = (
                other_logs - distribution.log_prob(data["action_parameters"], other)
            ).exp()
            traces = (ratio ** (1 / taken.shape[-1])).clamp(max=1)
            targets = retrace(data, q, values, traces, config.gamma)
            uncut = retrace(data, q, values, torch.ones_like(traces), config.gamma)
            value_targets = values + ratio.clamp(max=1) * (targets - q)
            sampled = ratio.clamp(max=config.truncation) * (uncut - values)
            correction = (1 - config.truncation / other_ratio).clamp(min=0) * (other_q - values)
        errors = (q - targets).square() + (values - value_targets).square()
        return sampled * logs + correction * other_logs, errors
