"""General value functions (Sutton et al., 2011), learnt as auxiliary tasks of the encoder.

They generalise UNREAL's reward prediction (Jaderberg et al., 2017) and terminal prediction (Kartal
et al., 2019) to several horizons and to each action. Their targets do not depend on the size of
the rewards, so one weight suits every game.
"""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from procgen_kit.learning.batch import Batch
from procgen_kit.options import Options

_CUMULANTS = 3
"""A positive reward, a negative reward, and the episode's termination."""


class GVFOptions(Options):
    gammas: list[Annotated[float, Field(ge=0, le=1)]] = Field([0, 0.6, 0.87], min_length=1)
    """The discounts. Each of the three cumulants is predicted at each of them."""
    loss_coeff: PositiveFloat = 4
    """The weight of the cross-entropy, which is summed over cumulants and averaged over gammas."""


class GVFHead(nn.Module):
    """Predicts for each action how soon a reward, a penalty and the episode's end will come."""

    def __init__(self, width: int, actions: int, options: GVFOptions) -> None:
        super().__init__()
        self._gammas = options.gammas
        # As in a duelling network, the last row is the state's share of every action's logits.
        self.linear = nn.Linear(width, (actions + 1) * _CUMULANTS * len(self._gammas))
        nn.init.orthogonal_(self.linear.weight, gain=0.01)
        nn.init.zeros_(self.linear.bias)

    def targets(self, batch: Batch) -> Tensor:
        """Return γ to the power of the steps until each event, `[time, env, cumulant * γ]`.

        An event after the end of the episode or of the batch counts as never coming.
        """
        events = torch.stack([batch.rewards > 0, batch.rewards < 0, batch.terminated], -1)
        targets = events[..., None].float().repeat(1, 1, 1, len(self._gammas))
        carry = targets.new_tensor(self._gammas) * ~batch.ended[..., None, None]
        for time in reversed(range(len(targets) - 1)):
            targets[time] = torch.maximum(targets[time], carry[time] * targets[time + 1])
        return targets.flatten(2)

    def cross_entropy(self, features: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of the predictions for the actions that were taken."""
        logits = self.linear(features).unflatten(-1, (-1, targets.shape[-1]))
        taken = logits.take_along_dim(actions.long()[..., None, None], -2)
        logits = taken[..., 0, :] + logits[..., -1, :]
        return _CUMULANTS * nn.functional.binary_cross_entropy_with_logits(logits, targets)
