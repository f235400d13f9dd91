"""How a file in the workspace gives a name to what it defines."""

from collections.abc import Callable

from procgen_kit.options import Options
from procgen_kit.plugins.objects import vectorized
from procgen_kit.plugins.registration import FactoryT, register, registrar


def register_algorithm(name: str) -> Callable[[FactoryT], FactoryT]:
    """Decorates an `Algorithm` subclass, which `run: <name>` then selects."""
    return registrar("algorithms", name, Options)


def register_model(name: str, options: type[Options] = Options) -> Callable[[FactoryT], FactoryT]:
    """Decorates `factory(observation_space, options)`, such as a `torch.nn.Module` subclass.

    The module maps a batch of observations to features `[batch, width]`; the algorithm adds its
    heads. `options` validates `custom_model_config`.
    """
    return registrar("models", name, options)


def register_vector_env(
    name: str, options: type[Options] = Options
) -> Callable[[FactoryT], FactoryT]:
    """Decorates `factory(options, seeds)`, which returns a `VectorEnv` with one env per seed.

    `options` validates `env_config`.
    """
    return registrar("envs", name, options)


def register_env(name: str, options: type[Options] = Options) -> Callable[[FactoryT], FactoryT]:
    """Decorates `factory(options)`, which returns one Gymnasium or PettingZoo parallel env.

    `options` validates `env_config`.
    """

    def decorate(factory: FactoryT) -> FactoryT:
        register("envs", name, vectorized(factory), options, factory)
        return factory

    if not isinstance(name, str):
        decorate(name)
    return decorate
