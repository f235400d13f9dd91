"""The options and the training loop that the offline algorithms share."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import nn

from procgen_kit.api import (
    Batch,
    Demonstrations,
    InputOptions,
    OffPolicyAlgorithm,
    Options,
    Replay,
    to_tensors,
)

_MEASURES = "play only measures this algorithm"


class OfflineOptions(Options):
    """The options of an offline algorithm. List this first among a config's bases."""

    unavailable: ClassVar[dict[str, str]] = dict.fromkeys(
        ("normalize_rewards", "normalize_rewards_gamma", "curiosity", "revisit_limit"), _MEASURES
    )

    updates_per_round: PositiveInt = 500
    """Gradient steps after each round of play, which only measures the policy."""
    train_batch_size: PositiveInt = 256
    """Samples in each minibatch."""
    rollout_fragment_length: PositiveInt | Literal["auto"] = 200
    """Steps that each env plays in a round."""
    min_sample_timesteps_per_iteration: NonNegativeInt = 0

    @property
    def whole_batch_size(self) -> int:
        return self.train_batch_size

    def round_length(self, envs: int) -> int:
        return 200 if self.rollout_fragment_length == "auto" else self.rollout_fragment_length


class OfflineReplayOptions(OfflineOptions, InputOptions):
    """The options of an off-policy algorithm whose replay buffer is the data set."""

    unavailable: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            (
                *("training_intensity", "num_steps_sampled_before_learning_starts"),
                *("random_timesteps", "target_network_update_freq", "lr_on_plateau"),
            ),
            _MEASURES,
        ),
        **dict.fromkeys(("replay_buffer_config", "hindsight"), "the data is the only replay"),
    }

    explore: bool = False
    random_timesteps: NonNegativeInt = 0

    @model_validator(mode="after")
    def _replay_fits(self) -> Any:
        """Skip the check of the replay buffer's capacity, since there is no such buffer."""
        return self


class OfflineReplay(OffPolicyAlgorithm[Any, Any]):
    """Feeds an off-policy algorithm's `update` from the data set. List it first as a base."""

    buffer_attributes: ClassVar[tuple[str, ...]] = ()
    replay: Demonstrations

    @classmethod
    def observations_kept(cls, config: Any) -> int:
        return 0

    def make_replay(self, frames: int) -> Replay:
        return Demonstrations(self.config, self.task)

    def filters_follow_play(self) -> bool:
        return False

    def learn(self, batch: Batch) -> dict[str, float]:
        config = self.config
        if not self.updates:
            parts = [part for part in vars(self).values() if isinstance(part, nn.Module)]
            self.replay.fit_filters(nn.ModuleList(parts))
        weights = torch.ones(config.train_batch_size, device=self.device)
        for _ in range(config.updates_per_round):
            data = to_tensors(self.read(self.replay.draw(config.train_batch_size)), self.device)
            self.update(data | {"weights": weights})
            self.updates += 1
            self.follow_targets()
        return {}
