"""Hybrid action representation (Li et al., 2022): TD3 in a latent space of hybrid actions."""

from typing import Annotated, Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from algorithms.actor_critic.critics import vector_size
from algorithms.actor_critic.ddpg import TD3, DeterministicPolicy, TD3Config
from algorithms.hybrid.actions import HybridActions, exploring
from procgen_kit.api import (
    Fixed,
    Optimizer,
    Schedule,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    take,
    to_tensors,
)

_HIDDEN, _STALE_ERROR, _MOST_FOR_PRETRAINING = 128, 0.1, 20_000
_SATURATION_PENALTY = 1e-2
"""Q is flat far from the border between two choices, so a saturated actor would stay there."""
_KL_COEFF = 0.005
"""Parameters span only -1 to 1, so at a weight of 1 the VAE's posterior collapses."""


class HyARConfig(TD3Config):
    n_step: Literal[1] = 1
    hindsight: None = None
    epsilon: Schedule = 0.1
    """The chance of a random hybrid action, or a schedule."""
    embedding_size: Annotated[PositiveInt, Fixed()] = 3
    """The part of a latent action that stands for the choice."""
    latent_size: Annotated[PositiveInt, Fixed()] = 3
    """The part that stands for its parameters."""
    representation_lr: Schedule = 1e-3
    """Of the embeddings and the VAE."""
    pretraining_updates: NonNegativeInt = 2000
    """Their gradient steps before TD3 begins."""
    representation_interval: PositiveInt = 10
    """After that, they take one for so many of TD3's."""
    dynamics_coeff: NonNegativeFloat = 1
    """The weight of predicting the change of state, which gives the latent space its meaning."""


def _mlp(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, _HIDDEN), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(_HIDDEN, outputs))


class Representation(nn.Module):
    """A table of choices, and a VAE of their parameters given the state and the choice."""

    bounds: Tensor
    """The centre and half-width of the central 96% of latents: the latent space constraint."""

    def __init__(self, config: HyARConfig, observed: int, hybrid: HybridActions) -> None:
        super().__init__()
        self.hybrid, self.sizes = hybrid, [config.embedding_size, config.latent_size]
        table = nn.init.orthogonal_(torch.empty(hybrid.choices, config.embedding_size))
        self.table = nn.Parameter(table - table.mean(0))
        condition = observed + config.embedding_size
        self.encoder = _mlp(condition + hybrid.size, 2 * config.latent_size)
        self.decoder = _mlp(condition + config.latent_size, hybrid.size + observed)
        self.register_buffer("bounds", torch.tensor([[0.0], [1.0]]).repeat(1, config.latent_size))

    def encode(self, seen: Tensor, choices: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        inputs = [seen, self.table.tanh()[choices], parameters * self.hybrid.owned[choices]]
        mean, log_std = self.encoder(torch.cat(inputs, -1)).chunk(2, -1)
        return mean, log_std.clamp(-6, 2)

    def decode(self, seen: Tensor, choices: Tensor, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reconstructed parameters and the predicted state residual."""
        outputs = self.decoder(torch.cat([seen, self.table.tanh()[choices], latents], -1))
        return outputs[:, : self.hybrid.size].tanh(), outputs[:, self.hybrid.size :]

    def forward(self, seen: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Decode latent actions into their choices and parameters."""
        embeddings, latents = actions.split(self.sizes, -1)
        choices = (embeddings[:, None] - self.table.tanh()).square().sum(-1).argmin(-1)
        return choices, self.decode(seen, choices, self.bounds[0] + self.bounds[1] * latents)[0]

    def relabelled(self, data: Tree) -> Tensor:
        """Return the stored latent actions, re-encoded where they now decode to other actions."""
        seen, (choices, parameters) = data["observations"], self.hybrid.unpack(data["actions"])
        embeddings, latents = data["latents"].split(self.sizes, -1)
        meant, decoded = self(seen, data["latents"])
        errors = ((decoded - parameters) * self.hybrid.owned[choices]).abs().amax(-1)
        moved, drifted = meant != choices, (meant != choices) | (errors > _STALE_ERROR)
        fresh = self.table.tanh()[choices] + 0.1 * torch.randn_like(embeddings)
        encoded = (self.encode(seen, choices, parameters)[0] - self.bounds[0]) / self.bounds[1]
        parts = fresh.where(moved[:, None], embeddings), encoded.where(drifted[:, None], latents)
        return torch.cat(parts, -1).clamp(-1, 1)


class LatentPolicy(DeterministicPolicy):
    """Records the latent action behind each hybrid one as `latents`."""

    def __init__(self, config: HyARConfig, task: Task) -> None:
        hybrid, observed = HybridActions(task.action_space), vector_size(task.observation_space)
        super().__init__(config, task, config.embedding_size + config.latent_size)
        self.representation = Representation(config, observed, hybrid)
        self.epsilon = config.epsilon

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        latents, hybrid = super().act(observations, explore)[0], self.representation.hybrid
        choices, parameters = self.representation(observations, latents)
        if explore:
            is_random = exploring(self, self.epsilon, latents[:, :1])
            choices = torch.randint_like(choices, hybrid.choices).where(is_random[:, 0], choices)
            parameters = (2 * torch.rand_like(parameters) - 1).where(is_random, parameters)
        return hybrid.pack(choices, parameters), {"latents": latents}


@register_algorithm("HyAR")
class HyAR(TD3[HyARConfig]):
    """TD3 whose actions are points in the latent space of a VAE of hybrid actions."""

    policy: LatentPolicy
    config_class = HyARConfig

    def __init__(self, config: HyARConfig, policy: LatentPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.vae_optimizer = Optimizer(policy.representation, config, config.representation_lr)

    @classmethod
    def make_policy(cls, config: HyARConfig, task: Task) -> LatentPolicy:
        return LatentPolicy(config, task)

    def actor(self) -> nn.Module:
        return self.policy.network

    @independent_samples
    def actor_loss(self, policy: Any, observations: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        raw = policy(observations)
        q = self.critics(observations, raw.tanh(), first=True)
        return _SATURATION_PENALTY * raw.square().mean() - q.mean(), {}

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        config = self.config
        if not self.updates:
            stored = self.replay.transitions(self.replay.latest(_MOST_FOR_PRETRAINING), 1, 1)
            stored = to_tensors(stored, self.device)
            for _ in range(config.pretraining_updates):
                self.represent(
                    take(stored, torch.randint(len(stored["rewards"]), (config.train_batch_size,)))
                )
        if self.updates % config.representation_interval == 0:
            self.represent(data)
        with torch.no_grad():
            latents = self.policy.representation.relabelled(data)
        return super().update(data | {"actions": latents})

    def represent(self, data: Tree) -> None:
        """Take one gradient step on the representation, and move the latents' bounds."""
        vae = self.policy.representation
        noise = torch.randn(len(data["rewards"]), self.config.latent_size, device=self.device)
        self.vae_optimizer.step(self.representation_loss, data | {"noise": noise})
        with torch.no_grad():
            mean, log_std = vae.encode(data["observations"], *vae.hybrid.unpack(data["actions"]))
            low, high = (mean + log_std.exp() * noise).quantile(mean.new_tensor([0.02, 0.98]), 0)
            vae.bounds.lerp_(torch.stack([high + low, high - low + 1e-3]) / 2, 0.02)

    @independent_samples
    def representation_loss(
        self, vae: Representation, data: Tree
    ) -> tuple[Tensor, dict[str, Tensor]]:
        seen, (choices, parameters) = data["observations"], vae.hybrid.unpack(data["actions"])
        mean, log_std = vae.encode(seen, choices, parameters)
        decoded, change = vae.decode(seen, choices, mean + log_std.exp() * data["noise"])
        error = ((decoded - parameters) * vae.hybrid.owned[choices]).square().sum(-1).mean()
        misses = (change - (data["next_observations"] - seen)).square().sum(-1)
        dynamics = (misses * (data["discounts"] > 0)).mean()
        kl = 0.5 * (mean.square() + (2 * log_std).exp() - 2 * log_std - 1).sum(-1).mean()
        total = error + self.config.dynamics_coeff * dynamics + _KL_COEFF * kl
        return total, {"reconstruction_loss": error, "dynamics_loss": dynamics}
