"""Model-based policy optimisation (Janner et al., 2019)."""

import itertools
from typing import Annotated, Any, Literal

import torch
from gymnasium import spaces
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.actor_critic.critics import action_size, vector_size
from algorithms.actor_critic.sac import SAC, SACConfig, SoftPolicy
from procgen_kit.api import (
    Fixed,
    Fraction,
    Optimizer,
    ReplayOptions,
    Schedule,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    take,
    to_tensors,
    tree_map,
    value_at,
)

_MODEL_MINIBATCH, _MAX_FIT_STEPS = 256, 20_000
_ONE_HELD_OUT_IN = 11
_KEYS = ("observations", "actions", "rewards", "discounts", "next_observations", "weights")


class UniformOptions(ReplayOptions):
    type: Literal["uniform"] = "uniform"


class MBPOConfig(SACConfig):
    n_step: Literal[1] = 1
    hindsight: None = None
    replay_buffer_config: UniformOptions = UniformOptions()
    training_intensity: PositiveFloat | None = 5120
    ensemble_size: Annotated[PositiveInt, Fixed()] = 7
    """How many models of the dynamics are learnt."""
    num_elites: PositiveInt = 5
    """Rollouts use the best so many, by their error on held-out steps."""
    dynamics_hiddens: Annotated[list[PositiveInt], Fixed()] = [200, 200, 200, 200]
    """The layers of each model."""
    dynamics_lr: Schedule = 1e-3
    """Their learning rate."""
    dynamics_interval: PositiveInt = 250
    """Steps played between fits of the models. Each is followed by fresh rollouts."""
    dynamics_updates: PositiveInt = 500
    """Gradient steps in each fit."""
    num_rollouts: PositiveInt = 50_000
    """How many are branched from replayed states."""
    rollout_length: Schedule = 1
    """Their length, or a schedule."""
    real_share: Fraction = 0.05
    """Of each minibatch, the share that is real."""

    @model_validator(mode="after")
    def _elites_exist(self) -> "MBPOConfig":
        if self.num_elites > self.ensemble_size:
            raise ValueError("num_elites should be at most ensemble_size")
        return self


class Ensemble(nn.Module):
    """Each member predicts a Gaussian over the state's change and the reward, and termination."""

    input_moments: Tensor
    output_moments: Tensor

    def __init__(self, observed: int, actions: int, config: MBPOConfig) -> None:
        super().__init__()
        self.outputs = observed + 1
        sizes = [observed + actions, *config.dynamics_hiddens, 2 * self.outputs + 1]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for narrow, wide in itertools.pairwise(sizes):
            self.weights.append(torch.randn(config.ensemble_size, narrow, wide) / (2 * narrow**0.5))
            self.biases.append(torch.zeros(config.ensemble_size, 1, wide))
        for name, size in (("input_moments", sizes[0]), ("output_moments", self.outputs)):
            self.register_buffer(name, torch.stack([torch.ones(size), torch.zeros(size)]))

    def standardize_by(self, inputs: Tensor, outputs: Tensor) -> None:
        """Set the deviation and mean of each input and output from these samples."""
        deviation, mean = torch.std_mean(inputs, 0, correction=0)
        # An input that is constant here may vary in a rollout, and must not be magnified.
        self.input_moments.copy_(torch.stack([deviation.where(deviation > 1e-6, 1), mean]))
        deviation, mean = torch.std_mean(outputs, 0, correction=0)
        self.output_moments.copy_(torch.stack([deviation + 1e-6, mean]))

    def forward(self, inputs: Tensor, members: Any = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Map `[member, batch, input]` to standardised means, log variances and end logits."""
        values = (inputs - self.input_moments[1]) / self.input_moments[0]
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            values = nn.functional.silu(values) if number else values
            values = torch.baddbmm(bias[members], values, weight[members])
        mean, log_variance, ending = values.split([self.outputs, self.outputs, 1], -1)
        log_variance = 0.5 - nn.functional.softplus(0.5 - log_variance)
        return mean, nn.functional.softplus(log_variance + 10) - 10, ending[..., 0]

    @independent_samples
    def loss(self, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        """`data` is `[batch, member, ...]`, so that each member has its own samples."""
        data = tree_map(lambda part: part.transpose(0, 1), data)
        mean, log_variance, ending = self(data["inputs"])
        errors = (
            mean - (data["outputs"] - self.output_moments[1]) / self.output_moments[0]
        ).square()
        total = (errors * (-log_variance).exp() + log_variance).mean()
        total = total + nn.functional.binary_cross_entropy_with_logits(ending, data["ends"])
        return total, {"dynamics_error": errors.mean()}


@register_algorithm("MBPO")
class MBPO(SAC[MBPOConfig]):
    """SAC on short rollouts that an ensemble of models branches from real states."""

    config_class = MBPOConfig
    saved_attributes = (*SAC.saved_attributes, "fitted_at")
    buffer_attributes = (*SAC.buffer_attributes, "imagined")

    def __init__(self, config: MBPOConfig, policy: SoftPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        observed = spaces.flatdim(self.task.observation_space)
        self.ensemble = Ensemble(observed, policy.size, config).to(device)
        self.dynamics_optimizer = Optimizer(self.ensemble, config, config.dynamics_lr)
        self.fitted_at = 0
        self.imagined: dict[str, Tensor] = {}

    @classmethod
    def make_policy(cls, config: MBPOConfig, task: Task) -> SoftPolicy:
        vector_size(task.observation_space)
        action_size(task.action_space)
        return super().make_policy(config, task)

    def real(self, count: int) -> dict[str, Tensor]:
        """Return the latest real transitions, whose `discounts` are 1, or 0 at a true end."""
        slots = self.replay.latest(count)
        return dict(
            to_tensors(self.replay.transitions(slots, 1, 1) | {"slots": slots}, self.device)
        )

    def fit(self) -> Tensor:
        """Train the ensemble on the latest real steps, and return the indices of the elites."""
        config, real = self.config, self.real(_MAX_FIT_STEPS)
        goes_on = real["discounts"][:, None]  # A true end has no next observation.
        change = (real["next_observations"] - real["observations"].float()) * goes_on
        data = {
            "inputs": torch.cat([real["observations"], real["actions"]], 1),
            "outputs": torch.cat([change, real["rewards"][:, None]], 1),
            "ends": 1 - real["discounts"],
        }
        self.ensemble.standardize_by(data["inputs"], data["outputs"])
        is_held_out = real["slots"] % _ONE_HELD_OUT_IN == 1  # The same ones at every fit.
        held_out, rest = is_held_out.nonzero()[:, 0], (~is_held_out).nonzero()[:, 0]
        rest = rest if len(rest) else held_out
        for _ in range(config.dynamics_updates):
            rows = rest[torch.randint(len(rest), (_MODEL_MINIBATCH, config.ensemble_size))]
            self.dynamics_optimizer.step(Ensemble.loss, take(data, rows))
        with torch.no_grad():
            mean = self.ensemble(data["inputs"][held_out].expand(config.ensemble_size, -1, -1))[0]
            deviation, centre = self.ensemble.output_moments
            errors = (mean - (data["outputs"][held_out] - centre) / deviation).square().mean((1, 2))
        elites: Tensor = errors.argsort()[: config.num_elites]
        return elites

    @torch.no_grad()
    def imagine(self, elites: Tensor) -> dict[str, Tensor]:
        """Return the transitions of short rollouts, in which a random elite takes each step."""
        config, starts = self.config, self.real(self.config.replay_buffer_config.capacity)
        count = -(-config.num_rollouts // len(elites)) * len(elites)
        seen = starts["observations"].float()[torch.randint(len(starts["rewards"]), (count,))]
        is_alive, steps = torch.ones(count, dtype=torch.bool, device=self.device), []
        for _ in range(max(1, round(value_at(config.rollout_length, self.timesteps)))):
            order = torch.randperm(count)
            seen, is_alive = seen[order], is_alive[order]
            actions = self.policy.act(seen, explore=True)[0]
            inputs = torch.cat([seen, actions], 1).unflatten(0, (len(elites), -1))
            mean, log_variance, ending = (
                each.flatten(0, 1) for each in self.ensemble(inputs, elites)
            )
            deviation, centre = self.ensemble.output_moments
            drawn = centre + deviation * (mean + (log_variance / 2).exp() * torch.randn_like(mean))
            after, goes_on = seen + drawn[:, :-1], ending < 0
            values = (seen, actions, drawn[:, -1], config.gamma * goes_on, after, is_alive.float())
            steps.append(take(dict(zip(_KEYS, values, strict=True)), is_alive))
            seen, is_alive = after, is_alive & goes_on
        return dict(tree_map(lambda *parts: torch.cat(parts), *steps))

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        config = self.config
        if not self.imagined or self.timesteps - self.fitted_at >= config.dynamics_interval:
            self.imagined, self.fitted_at = self.imagine(self.fit()), self.timesteps
        real = round(config.real_share * config.train_batch_size)
        rows = torch.randint(len(self.imagined["rewards"]), (config.train_batch_size - real,))
        super().update(
            {k: torch.cat([data[k][:real], self.imagined[k][rows].to(self.device)]) for k in _KEYS}
        )
        return None
