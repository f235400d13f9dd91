"""Run folders with chosen results, written from the record of a real run of release 1."""

import json
from pathlib import Path

(REAL_RUN,) = (Path(__file__).parent / "data/format_1/format-1").iterdir()


def write_run(root, name, game, seed, results, *, batch=100, seconds=2, stop=None, **config):
    """Write one run. Each of `results` is a return, or a dict of keys to add to that line."""
    record = json.loads((REAL_RUN / "run.json").read_text()) | {"seed": seed}
    record["requested"] |= {"env": "procgen_env_wrapper", "stop": stop or {}}
    record["requested"]["config"] |= {"env_config": {"env_name": game}} | config
    rows = [
        {"training_iteration": at, "timesteps_total": at * batch, "time_total_s": at * seconds}
        | {"stop_reason": "timesteps_total" if at == len(results) else None}
        | (result if isinstance(result, dict) else {"episode_reward_mean": result})
        for at, result in enumerate(results, 1)
    ]
    folder = root / name / f"PPO_{len(list((root / name).glob('*')))}"
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def on_games(**returns):
    """Return the keys with which an agent that trains on several games reports their returns."""
    games = {game: {"episode_reward_mean": value} for game, value in returns.items()}
    return {"episode_reward_mean": 99, "games": games}
