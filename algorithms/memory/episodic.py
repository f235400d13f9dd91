"""NGU's episodic novelty reward (Badia et al., 2020, algorithm 1)."""

import copy

import torch
from torch import Tensor, nn

from procgen_kit.api import Batch, flatten_time, take

_NEIGHBOURS = 10
"""With so few, the similarity never reaches the 8 at which the paper cuts the reward to 0."""
_KERNEL_EPSILON, _CLUSTER_DISTANCE, _PSEUDO_COUNT_CONSTANT = 1e-4, 0.008, 1e-3
_DISTANCE_AVERAGING_RATE = 0.01


class EpisodicMemory:
    """Holds the embeddings of each env's episode, and rewards a state for being far from them.

    An episode is embedded throughout by the network as it was at its start. One gradient step moves
    an embedding by more than the kernel's width, so a revisited state would otherwise look new.
    """

    def __init__(self, envs: int, size: int, prior_count: float, device: torch.device) -> None:
        self._size, self._prior_count = size, prior_count
        self._networks: dict[int, nn.Module] = {}
        self._embeddings = torch.zeros(0)
        self.counts = torch.zeros(envs, dtype=torch.long, device=device)
        self._mean_distance = torch.zeros((), device=device)
        """A running mean of the squared distance to the nearest neighbours."""

    @torch.no_grad()
    def rewards(self, batch: Batch, network: nn.Module) -> Tensor:
        """Return the reward for each step's next state, `[time, env]`, and remember those states.

        A step that terminates has no next state, and gets 0.
        """
        starts = torch.cat([self.counts[None] == 0, batch.ended[:-1]])
        following = self._embed(batch, starts, network)
        if not len(self._embeddings):
            self._embeddings = following.new_zeros(len(self.counts), self._size, following.shape[2])
        firsts, rewards = torch.zeros_like(following), torch.zeros_like(batch.rewards)
        if starts.any():
            firsts[starts] = network(take(take(batch.observations, slice(-1)), starts))
        for time, ended in enumerate(batch.ended):
            self._remember(firsts[time], starts[time])
            rewards[time] = self._novelty(following[time])
            self._remember(following[time], ~ended)
            self.counts[ended] = 0
        return rewards * ~batch.terminated

    def _embed(self, batch: Batch, starts: Tensor, network: nn.Module) -> Tensor:
        """Embed each next observation by its episode's network, as `[time, env, width]`."""
        seen, is_new = batch.next_observations(), starts.cumsum(0) > 0
        embeddings: Tensor = network(flatten_time(seen)).unflatten(0, starts.shape)
        frozen = copy.deepcopy(network) if starts.any() else network
        for env, carried in enumerate((~is_new).sum(0).tolist()):
            if carried:
                embeddings[:carried, env] = self._networks[env](take(seen, (slice(carried), env)))
            if carried < len(starts):
                self._networks[env] = frozen
        return embeddings

    def _remember(self, embeddings: Tensor, envs: Tensor) -> None:
        self._embeddings[envs, self.counts[envs] % self._size] = embeddings[envs]
        self.counts += envs

    def _novelty(self, embeddings: Tensor) -> Tensor:
        used = min(self._size, int(self.counts.max()))
        distances = (self._embeddings[:, :used] - embeddings[:, None]).square().sum(-1)
        is_empty = torch.arange(used, device=embeddings.device) >= self.counts[:, None]
        distances = distances.masked_fill(is_empty, torch.inf)
        nearest = distances.topk(min(_NEIGHBOURS, used), largest=False).values
        rate = _DISTANCE_AVERAGING_RATE if self._mean_distance else 1
        self._mean_distance = self._mean_distance.lerp(nearest[nearest.isfinite()].mean(), rate)
        relative = (nearest / (self._mean_distance + 1e-12) - _CLUSTER_DISTANCE).clamp(min=0)
        pseudo_counts = (_KERNEL_EPSILON / (relative + _KERNEL_EPSILON)).sum(1)
        return ((self._prior_count + pseudo_counts).sqrt() + _PSEUDO_COUNT_CONSTANT).reciprocal()
