"""Getting samples from RLlib's runner group: in step with the learner, or without waiting."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from procgen_kit import interruption
from procgen_kit.errors import RunError
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.sampling.sampler import Sample, share_budget
from procgen_kit.training.env_runner import SampleRequest

_SECONDS_WITHOUT_RUNNERS = 120
_SECONDS_BETWEEN_PROBES = 1
_MOST_GAME_STEPS_TO_A_STEP = 8


class RemoteRunners:
    """All runners play one round with the same weights."""

    def __init__(self, group: Any, config: SamplingConfig) -> None:
        self._group, self._config = group, config
        self._next_probe = 0.0

    def sample(self, request: SampleRequest) -> list[Sample]:
        """Share out a request that is for all runners together."""
        request = replace(request, weights=ray.put(request.weights))
        self._restore_runners()
        give_up_at = time.monotonic() + _SECONDS_WITHOUT_RUNNERS
        while not (replies := self._ask(request)) and not interruption.due():
            if self._is_waiting():
                give_up_at = time.monotonic() + _SECONDS_WITHOUT_RUNNERS
                continue
            if time.monotonic() > give_up_at:
                raise RunError(
                    f"no runner has delivered for {_SECONDS_WITHOUT_RUNNERS} s: they keep dying, or"
                    " their nodes are gone. With num_env_runners: 0 a crash is easier to see."
                )
            time.sleep(0.2)
            self._restore_runners()
        for reply in replies:
            if isinstance(reply, RunError):
                raise reply
        return replies

    def health(self) -> dict[str, int]:
        return {
            "num_healthy_workers": self._group.num_healthy_remote_workers(),
            "num_remote_worker_restarts": self._group.num_remote_worker_restarts(),
        }

    def close(self) -> None:
        """Do nothing, since RLlib stops its own runners."""

    def _restore_runners(self) -> None:
        """Take back those that have restarted. They need no state: a request has the weights."""
        if time.monotonic() >= self._next_probe:
            self._group.probe_unhealthy_env_runners(timeout_seconds=0.2)
            self._next_probe = time.monotonic() + _SECONDS_BETWEEN_PROBES

    def _is_waiting(self) -> bool:
        return False

    def _ask(self, request: SampleRequest) -> list[Any]:
        """The runners that are alive play longer, to make up for any that are not."""
        if not (runners := self._group.healthy_worker_ids()):
            return []
        envs_each = self._config.num_envs_per_env_runner
        steps = self._config.round_length(len(runners) * envs_each)
        shares = share_budget(request.budget, len(runners), envs_each)
        calls = [_call(replace(request, steps=steps, budget=share)) for share in shares]
        return list(self._group.foreach_env_runner(calls, remote_worker_ids=runners))


class AsynchronousRunners(RemoteRunners):
    """Each runner gets its next request as it delivers, and plays on while the learner learns.

    A request holds its share of the budget until it is answered, so the budget is never passed.
    """

    def __init__(self, group: Any, config: SamplingConfig) -> None:
        super().__init__(group, config)
        self._held: dict[int, float] = {}

    def _is_waiting(self) -> bool:
        return bool(self._held)

    def _ask(self, request: SampleRequest) -> list[Any]:
        self._send(request)
        replies = self._group.fetch_ready_async_reqs(tags="sample", timeout_seconds=0.005)
        healthy = self._group.healthy_worker_ids()
        self._held = {
            runner: share
            for runner, share in self._held.items()
            if runner in healthy and runner not in dict(replies)
        }
        samples = [reply for _, reply in replies]
        if samples and not any(isinstance(sample, RunError) for sample in samples):
            spent = sum(sample.game_steps for sample in samples)
            if any(sample.budget_spent for sample in samples) and not self._held:
                return samples
            for sample in samples:
                sample.budget_spent = False  # Only its own share was.
            self._send(replace(request, budget=request.budget - spent))
        return samples

    def _send(self, request: SampleRequest) -> None:
        envs = self._config.num_envs_per_env_runner
        steps, runners = self._config.round_length(envs), self._config.num_env_runners
        for runner in self._group.healthy_worker_ids():
            free = request.budget - sum(self._held.values())
            # Enough for a wrapper that skips frames. The last of the budget goes to one runner.
            ample = max(_MOST_GAME_STEPS_TO_A_STEP * steps * envs, free // (2 * runners))
            if runner in self._held or free <= 0 or (self._held and free < ample):
                continue
            self._held[runner] = share = min(free, ample) if free < math.inf else 0
            call = _call(replace(request, steps=steps, budget=share or free))
            self._group.foreach_env_runner_async(call, tag="sample", remote_worker_ids=[runner])


def _call(request: SampleRequest) -> Callable[[Any], Sample]:
    return lambda runner: runner.sample(request=replace(request, weights=ray.get(request.weights)))
