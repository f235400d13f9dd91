"""Actor-critic with experience replay (Wang et al., 2017)."""

from typing import Annotated, Any, Literal

import torch
from gymnasium import spaces
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from algorithms.policy_gradient.off_policy_ppo import ReplayedPolicy, ReplayedPolicyConfig
from procgen_kit.api import (
    Added,
    Batch,
    InputError,
    OffPolicyAlgorithm,
    Optimizer,
    Replay,
    Slots,
    Target,
    Task,
    Tree,
    independent_samples,
    over_time,
    register_algorithm,
    to_tensors,
    value_at,
)

_ACTIONS_FOR_THE_MEAN = 5
_LEAST_PROBABILITY = 1e-8
"""Gradients with respect to a probability are divided by it, and then squared."""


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
    trust_region_in_logits: Annotated[bool, Added(before=True)] = False
    """With discrete actions, take that gradient in the logits. The paper takes probabilities."""

    @property
    def lookahead(self) -> int:
        return self.rollout_fragment_length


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
        """Return the action parameters, and the critic's features."""
        network = self.network
        features = network.features(observations)
        parameters = network.action_parameters(features, observations)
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
    """Return each sample's nearest direction that raises the KL by at most `limit` (eq. 12)."""
    excess = ((gradient * kl_gradient).sum(-1) - limit) / (kl_gradient.square().sum(-1) + 1e-8)
    return gradient - excess.clamp(min=0)[..., None] * kl_gradient


@register_algorithm("ACER")
class ACER(OffPolicyAlgorithm[ACERConfig, ACERPolicy]):
    """Retrace, truncated importance weights with bias correction, and a trust region."""

    config_class = ACERConfig
    supports_action_masks = True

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
        """Store the batch, and take the on-policy step that precedes those from replay."""
        slots, ended = super().store(batch), batch.ended.cpu()
        if self.replay.added < self.config.num_steps_sampled_before_learning_starts:
            return slots
        times, starts = torch.arange(len(ended))[:, None], ended.roll(1, 0)
        # Counted from each episode's start, so that no two sequences share a step.
        since_start = times - (times * starts).cummax(0).values
        is_first = since_start % self.config.rollout_fragment_length == 0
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

    @independent_samples
    def loss(self, policy: ACERPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a loss whose gradient is the trust region's step plus the critic's gradient."""
        config, shares = self.config, data["shares"]
        statistics, features = over_time(policy.parts, data["observations"])
        in_probabilities = policy.is_discrete and not config.trust_region_in_logits
        # The trust region is solved for a detached copy of the distribution's statistics, φ.
        if in_probabilities:
            statistics = statistics.softmax(-1)
            phi = statistics.detach().clamp(min=_LEAST_PROBABILITY).requires_grad_()
        else:
            phi = statistics.detach().requires_grad_()
        if policy.is_discrete:
            logs = phi.log() if in_probabilities else phi.log_softmax(-1)
            gain, errors = self.discrete_terms(policy, logs, features, data)
            average = data["average"].log_softmax(-1)
            entropy, kl = -(logs.exp() * logs).sum(-1), (average.exp() * (average - logs)).sum(-1)
        else:
            gain, errors = self.continuous_terms(policy, phi, features, data)
            distribution = policy.network.distribution
            entropy, kl = distribution.entropy(phi), distribution.kl(data["average"], phi)
        gain = gain + value_at(config.entropy_coeff, self.timesteps) * entropy
        direction = gradient = torch.autograd.grad(gain.sum(), phi, retain_graph=True)[0]
        if config.trust_region:
            (kl_gradient,) = torch.autograd.grad(kl.sum(), phi)
            direction = within_trust_region(gradient, kl_gradient, config.trust_region)
        policy_loss = -(shares * (direction * statistics).sum(-1)).mean()
        vf_loss = (shares * errors).mean() / 2
        return policy_loss + config.vf_loss_coeff * vf_loss, {
            "vf_loss": vf_loss,
            "entropy": (shares * entropy).mean(),
            "kl": (shares * kl).mean(),
            "trust_region_fraction": (shares * (direction != gradient).any(-1)).mean(),
            "errors": (shares * errors).mean(1).sqrt(),
        }

    @independent_samples
    def discrete_terms(self, policy: ACERPolicy, logs: Tensor, features: Tensor, data: Tree) -> Any:
        """Return each step's policy objective (eq. 9) and critic error, given log-probabilities."""
        truncation, taken = self.config.truncation, data["actions"][..., None]
        all_q = policy.q_head(features)
        q = all_q.gather(-1, taken)[..., 0]
        with torch.no_grad():
            probabilities, ratios = (
                logs.exp(),
                (logs - data["action_parameters"].log_softmax(-1)).exp(),
            )
            values, ratio = (probabilities * all_q).sum(-1), ratios.gather(-1, taken)[..., 0]
            targets = retrace(data, q, values, ratio.clamp(max=1), self.config.gamma)
            sampled = ratio.clamp(max=truncation) * (targets - values)
            correction = (
                probabilities * (1 - truncation / ratios).clamp(min=0) * (all_q - values[..., None])
            )
        gain = sampled * logs.gather(-1, taken)[..., 0] + (correction * logs).sum(-1)
        return gain, (q - targets).square()

    @independent_samples
    def continuous_terms(
        self, policy: ACERPolicy, parameters: Tensor, features: Tensor, data: Tree
    ) -> Any:
        """Return each step's policy objective and critic error, as in the paper's algorithm 3."""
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
