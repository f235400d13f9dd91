"""The `scheduler` section, which chooses one of Tune's."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from procgen_kit.errors import InputError, located, suggest
from procgen_kit.experiment.ranges import KINDS, Range
from procgen_kit.experiment.stop import check_result_key
from procgen_kit.options import Options, as_mapping, parse_options


class Scheduler(Options):
    type: Literal["asha", "pbt"]
    """Asynchronous successive halving, or population-based training."""
    metric: str = "episode_reward_mean"
    """The result that ranks the trials: any that `stop` takes."""
    mode: Literal["max", "min"] = "max"
    """Whether more of it is better, or less."""
    time_attr: Literal["timesteps_total", "training_iteration", "time_total_s"] = "timesteps_total"
    """The unit of the periods below."""


class Asha(Scheduler):
    grace_period: PositiveFloat | None = None
    """When trials are first compared. Null is `stop`'s limit over `reduction_factor` squared."""
    reduction_factor: float = Field(4, gt=1)
    """One trial in so many passes each comparison, and the next one is so many times later."""


class Population(Scheduler):
    perturbation_interval: PositiveFloat
    """How often a trial is compared with the others."""
    hyperparam_mutations: dict[str, Any] = Field(min_length=1)
    """Keys of `config`, each with a range or a list of values."""
    burn_in_period: NonNegativeFloat = 0
    """No trial is compared before this."""
    quantile_fraction: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """This share of the worst trials copies from the same share of the best."""
    resample_probability: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The chance that a copied value is drawn anew, rather than nudged."""

    def ranges(self) -> dict[str, Range]:
        found = {}
        for key, written in self.hyperparam_mutations.items():
            with located(f"scheduler.hyperparam_mutations.{key}"):
                if key in _FIXED or key.startswith("num_") != (key == "num_epochs"):
                    raise InputError("cannot change while a trial trains.")
                if not (
                    each := Range.of({"choice": written} if type(written) is list else written)
                ):
                    raise InputError(f"should be a list, or a range: {', '.join(KINDS)}.")
                found[key] = each
        return found


_FIXED = ("seed", "env_config", "model", "observation_filter", "preprocessor")
_TYPES: dict[str, type[Scheduler]] = {"asha": Asha, "pbt": Population}


def parse_scheduler(section: Any) -> Scheduler | None:
    if section is None:
        return None
    values = {"type": section} if isinstance(section, str) else as_mapping(section, "scheduler")
    kind = str(values.get("type")).lower()
    if kind not in _TYPES:
        raise InputError(
            f"scheduler.type: should be asha or pbt.{suggest(kind, _TYPES, list_up_to=0)}"
        )
    scheduler = parse_options(_TYPES[kind], values | {"type": kind}, "scheduler")
    check_result_key(scheduler.metric, "scheduler.metric")
    return scheduler
