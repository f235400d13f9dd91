"""`procgen-kit list`."""

from procgen_kit.cli import output
from procgen_kit.plugins import registry
from procgen_kit.plugins.registration import Kind


def list_names(kind: Kind) -> None:
    plugins = registry.load_all(kind)
    width = max(map(len, plugins), default=0)
    for name in sorted(plugins, key=str.lower):
        print(f"{name:{width}}  {plugins[name].summary}".rstrip())
    if kind == "envs":
        output.errors.print("Any EnvPool or Gymnasium id works too, such as CartPole-v1.")
    if kind == "algorithms":
        output.errors.print("RLlib's own work too, as rllib/PPO, rllib/DQN and so on.")
    for problem in registry.broken_files():
        output.notice(problem)
