"""The top-level keys of an experiment."""

from typing import Annotated, Any

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from procgen_kit.options import Added, Options


class Experiment(Options):
    """The keys directly under an experiment's name."""

    env: str
    """A name from `procgen-kit list envs`, or an EnvPool or Gymnasium id."""
    run: str
    """A name from `procgen-kit list algorithms`."""
    action_masks: Annotated[bool, Added(before=False, affects_procgen=False)] = True
    """Take only the actions that the env's action masks allow, if it gives any."""
    stop: Any = None
    """Results and the values at which they end the run."""
    config: Any = None
    """The algorithm's options."""
    checkpoint_freq: NonNegativeInt = 0
    """Write a checkpoint every so many iterations. 0 leaves it to `checkpoint_interval_s`."""
    checkpoint_interval_s: PositiveFloat | None = 300
    """Write a checkpoint at least this often."""
    checkpoint_at_end: bool = True
    """Write a checkpoint when `stop` is reached."""
    keep_checkpoints_num: PositiveInt | None = None
    """Keep only the newest so many. Null keeps all."""
    keep_best_checkpoint: bool = True
    """Beside those, keep the weights with the best evaluation, or else the best training return."""
    best_checkpoint_metric: Annotated[str | None, Added(before=None)] = None
    """Rank them by a custom metric instead, such as `evaluation/custom_metrics/is_success_mean`.
    With a `-` in front, the lowest is best."""
    checkpoint_buffers: bool = True
    """Save replay buffers in checkpoints. If false, a resumed run begins with empty ones."""
    upload_dir: str | None = None
    """A storage URI that gets a copy of the results, unless `--upload-dir` is given."""
    num_samples: PositiveInt = 1
    """Draw the ranges this many times. Without a range, repeat each trial with new seeds."""
    search_seed: NonNegativeInt = 0
    """Decides what is drawn from the ranges."""
    scheduler: Any = None
    """Stops weak trials early (`asha`), or replaces them with strong ones (`pbt`)."""
    search: Annotated[Any, Added(before=None)] = None
    """Lets a searcher (`optuna`) choose the ranges' values from the scores so far."""
    restore: str | None = None
    """A checkpoint from which a new run carries on, even with other settings."""
    disable_evaluation_worker: bool = False
    """For `procgen-kit validate`: the competition's evaluator then adds no worker."""
    local_dir: str | None = None
    """Where results go, unless `--local-dir` is given. Null is ~/ray_results."""
