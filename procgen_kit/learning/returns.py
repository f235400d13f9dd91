"""Advantages and returns."""

import torch
from torch import Tensor


def generalized_advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, gamma: float, lam: float
) -> Tensor:
    """GAE (Schulman et al., 2016). Every tensor is `[time, env]`; see `Batch.next_values`."""
    advantages = rewards + gamma * next_values - values
    carry = gamma * lam * ~ended
    for time in reversed(range(len(rewards) - 1)):
        advantages[time].addcmul_(carry[time], advantages[time + 1])
    return advantages


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    """1 for perfect predictions, 0 for a constant, NaN where the targets do not vary."""
    variance = targets.var(correction=0)
    ratio = (targets - predictions).var(correction=0) / variance
    return torch.where(variance > 0, 1 - ratio, torch.nan)
