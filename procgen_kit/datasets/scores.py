"""Returns on D4RL's scale, from 0 for a poor policy to 100 for an expert."""

from pathlib import Path

from procgen_kit.datasets.config import InputOptions
from procgen_kit.experiment.trial import Trial


def with_reference_returns(trial: Trial) -> Trial:
    """Copy the data set's reference returns into the config, so that rollout needs no data."""
    if not isinstance(trial.config, InputOptions) or trial.config.reference_returns:
        return trial
    from procgen_kit.datasets.dataset import reference_returns  # Its libraries are slow to load.

    found = reference_returns(Path(trial.config.input), trial.config.env_config)
    return trial.with_config(reference_returns=found)


def normalized_score(trial: Trial, mean_return: float | None) -> dict[str, float | None]:
    """Return `normalized_score` for a result, or nothing if no reference returns are known."""
    if not isinstance(trial.config, InputOptions) or not trial.config.reference_returns:
        return {}
    low, high = trial.config.reference_returns
    score = None if mean_return is None else 100 * (mean_return - low) / (high - low)
    return {"normalized_score": score}
