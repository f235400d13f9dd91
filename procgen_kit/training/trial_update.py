"""One small update of a trial's algorithm, which `check` runs to find faults in a loss."""

from contextlib import closing

import torch

from procgen_kit import interruption
from procgen_kit.errors import InputError, RunError, short_traceback, skipping_breakpoints
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.algorithm import LearningAlgorithm
from procgen_kit.learning.optimizer import step_limit
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.training.env_runner import EnvRunner, SampleRequest, env_spaces
from procgen_kit.training.learner import Learner
from procgen_kit.training.process_state import ProcessState

_LIMITS = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 8,
    "train_batch_size": 256,
    "minibatch_size": 256,
    "num_epochs": 1,
    "num_steps_sampled_before_learning_starts": 256,
}
_MOST_STEPS_OF_A_LOSS = 32
_MOST_TIMESTEPS = 2048
_MOST_SECONDS = 20


def try_update(trial: Trial) -> None:
    """Sample a small batch on the CPU and learn from it."""
    smaller = {
        key: most
        for key, most in _LIMITS.items()
        if isinstance(value := getattr(trial.config, key, None), int) and value > most
    }
    try:
        with ProcessState({}).active(), skipping_breakpoints():
            _update(trial.with_config(**smaller))
    except (InputError, RunError):
        raise
    except Exception as error:
        sizes = ", ".join(f"{key}: {value}" for key, value in smaller.items())
        raise InputError(
            f"{trial.experiment.run} fails in a small update{f' ({sizes})' if sizes else ''}:\n"
            + short_traceback(error)
        ) from None


def _update(trial: Trial) -> None:
    config, device = trial.config, torch.device("cpu")
    learner = Learner(trial, env_spaces(trial), device)
    steps, timesteps = config.round_length(config.num_envs), 0
    with (
        closing(EnvRunner(trial, Callbacks(), device, learner.policy)) as runner,
        step_limit(_MOST_STEPS_OF_A_LOSS) as stepped,
    ):
        while timesteps < _MOST_TIMESTEPS:
            message = learner.message_for_envs()
            request = SampleRequest(steps, float("inf"), timesteps, _MOST_SECONDS, None, message)
            (sample,) = runner.sample(request)
            if not sample.batch or interruption.due():
                break
            is_cut_short = learner.update(sample.batch, timesteps, _MOST_SECONDS, 0) is None
            timesteps += max(sample.game_steps, 1)
            if is_cut_short:
                break
            if stepped or not isinstance(learner.algorithm, LearningAlgorithm):
                learner.summarize(None, timesteps)
                break
            if not hasattr(config, "num_steps_sampled_before_learning_starts"):
                break
    learner.algorithm._require_optimizers()
