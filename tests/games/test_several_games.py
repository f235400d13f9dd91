"""One agent on several games, and rollouts on chosen levels."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import SMALL_PPO, Loop, experiment, make_trial, save, write, write_experiments

import procgen_kit as pk
from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.errors import InputError
from procgen_kit.games.facts import GAME_NAMES
from procgen_kit.grading.rules import Entry, Rules
from procgen_kit.learning.batch import join
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.sampling.player import Outcome
from procgen_kit.training.best import BestWeights

PAIR = ["starpilot", "fruitbot"]
RANGES = {"fruitbot": (-1.5, 32.4), "starpilot": (2.5, 64)}
TINY = SMALL_PPO | {"model": {"custom_model": "mlp", "fcnet_hiddens": [2]}}


def random_policy(env="procgen_env_wrapper", horizon=None, **options):
    return make_trial(env, "RandomPolicy", env_config=options, horizon=horizon)


def checkpoint_of(trial, tmp_path):
    return save(Loop(trial), tmp_path / "checkpoint_1").folder


def test_each_env_plays_the_game_that_it_is_said_to():
    options = {"num_levels": 1, "start_level": 9}
    env, rows = random_policy(env_name=PAIR, **options).make_env(list(range(5))), np.arange(5)
    env.reset(rows)
    for ended in ([0, 3], [1, 2, 4], rows):
        frames = env.reset(np.array(ended))
    step = env.step(actions := np.array([1, 7, 9, 5, 3]), rows)
    assert sorted(Counter(step.info["game"]).values()) == [2, 3]
    for row, game in enumerate(step.info["game"]):
        assert GAME_NAMES[env._meter.game_ids[row]] == game
        alone, only = random_policy(env_name=str(game), **options).make_env([0]), np.arange(1)
        assert np.array_equal(alone.reset(only)[0], frames[row])
        assert np.array_equal(
            alone.step(actions[[row]], only).observations[0], step.observations[row]
        )


@pytest.mark.parametrize("envs", [1, 3, 4])
def test_the_games_share_the_steps_evenly_whatever_the_number_of_envs(envs):
    trial = random_policy(env_name=[*PAIR, "maze"], horizon=5)
    batch = Loop(trial, trial.make_env(list(range(envs)))).sample(60).batch
    ids, steps = join([batch, batch]).game_ids.unique(return_counts=True)
    assert [GAME_NAMES[each] for each in ids] == ["fruitbot", "maze", "starpilot"]
    assert steps.tolist() == [2 * 20 * envs] * 3


def test_a_set_of_games_has_one_spelling():
    assert random_policy(env_name="all").games == list(GAME_NAMES)
    assert random_policy(env_name=PAIR).game == "fruitbot+starpilot"
    assert random_policy(env_name=["maze"]).config == random_policy(env_name="maze").config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_name": ["maze", "coinrn"]}, "Did you mean 'coinrun'"),
        ({"env_name": []}, "at least one"),
        ({"env_name": ["maze", "maze"]}, "each only once"),
        ({"env_name": PAIR, "distribution_mode": "extreme"}, "fruitbot has no distribution_mode"),
    ],
)
def test_refuses_a_bad_list(options, message):
    with pytest.raises(InputError, match=message):
        random_policy(**options)


def test_level_replay_refuses_several_games():
    config = {"env_config": {"env_name": PAIR, "num_levels": 5}, "level_replay": {}}
    with pytest.raises(InputError, match="one game"):
        Loop(make_trial("procgen_env_wrapper", **TINY, **config)).sample()


def test_reduced_actions_are_the_union_and_stay_so_on_one_game():
    trial = random_policy(env_name=["maze", "plunder"], reduced_actions=True)
    on_one = trial.for_rollout({"env_config": {"env_name": "maze"}})
    for each in (trial, on_one):
        assert each.make_env([0]).kept.tolist() == [1, 3, 4, 5, 7, 9]


def test_each_game_has_its_own_reward_scale_which_a_checkpoint_keeps():
    config = {"env_config": {"env_name": PAIR}, "normalize_rewards": True}
    loop, resumed = (Loop(make_trial("procgen_env_wrapper", **TINY, **config)) for _ in range(2))
    batch = loop.sample(8).batch
    is_starpilot = batch.game_ids == GAME_NAMES.index("starpilot")
    batch.rewards[:] = torch.arange(8.0)[:, None] * torch.where(is_starpilot, 100, 1)
    batch.terminated[:], batch.truncated[:], seen = True, False, []
    for algorithm in (loop.algorithm, resumed.algorithm):
        algorithm.learn = lambda batch: seen.append(batch.rewards) or {}
    loop.algorithm._update(batch, 0)
    expected = torch.arange(8.0) / torch.arange(8.0).std(correction=0)
    torch.testing.assert_close(seen[0], expected[:, None].expand(8, 8))

    resumed.algorithm._restore(loop.algorithm._state())
    batch.rewards.mul_(3)
    loop.algorithm._update(batch, 0)
    resumed.algorithm._update(batch, 0)
    assert torch.equal(seen[1], seen[2])
    assert not torch.allclose(seen[0], seen[1])


def outcomes(**returns):
    return [
        Outcome(value, 1, 0, {}, None, game, RANGES)
        for game, values in returns.items()
        for value in values
    ]


def test_short_episodes_do_not_crowd_a_game_out_of_the_results():
    window, resumed = EpisodeWindow(2), EpisodeWindow(2)
    window.add(outcomes(starpilot=[64]))
    assert window.results()["mean_normalized_return"] is None
    resumed.load_state_dict(window.state_dict())
    resumed.add(outcomes(fruitbot=[-1.5] * 5))
    results = resumed.results()
    assert results["games"]["starpilot"]["episode_reward_mean"] == 64
    assert results["games"]["starpilot"]["episodes_this_iter"] == 0
    assert results["mean_normalized_return"] == 0.5


@pytest.mark.parametrize("by_evaluation", [False, True])
def test_the_best_weights_have_the_best_normalised_mean(by_evaluation):
    """The second result has the best normalised mean, and the third the best pooled return."""
    best = BestWeights(by_evaluation, None)
    for iteration, (fruitbot, starpilot) in enumerate([(0, 0), (32.4, 2.5), (-1.5, 50)], 1):
        window = EpisodeWindow(1)
        window.add(outcomes(fruitbot=[fruitbot] * 10, starpilot=[starpilot] * 10))
        result = window.results() | {"iteration": iteration, "evaluation": window.results()}
        best.observe(result, lambda: Snapshot({}, {}))
    result = best.take_unsaved().result
    assert result["iteration"] == (2 if by_evaluation else 1)  # Its weights played the second.
    assert (result["best"]["value"], result["best"]["episodes"]) == (0.5, 20)


def test_a_run_gives_each_games_return_in_results_rollout_and_report(tmp_path, cli):
    config = TINY | {"horizon": 12, "evaluation_interval": 1, "evaluation_duration": 2}
    config["env_config"] = {"env_name": PAIR, "num_levels": 5, "reduced_actions": True}
    document = experiment("procgen_env_wrapper", stop={"training_iteration": 2}, **config)
    file, runs = write_experiments(tmp_path, pair=document), tmp_path / "runs"
    cli("train", "-f", file, "--in-process", "--local-dir", runs, "-s", 0)
    result = json.loads(next(runs.rglob("result.json")).read_text().splitlines()[-1])
    for section in (result, result["evaluation"]):
        scores = [
            (section["games"][game]["episode_reward_mean"] - low) / (high - low)
            for game, (low, high) in RANGES.items()
        ]
        assert section["mean_normalized_return"] == pytest.approx(np.mean(scores))
    table = pk.load_results(runs).query("training_iteration == 2").set_index("game")
    for game in PAIR:
        train, test = result["games"][game], result["evaluation"]["games"][game]
        assert test["episodes_this_iter"] == 2
        assert test["train_test_gap"] == train["episode_reward_mean"] - test["episode_reward_mean"]
        assert table.loc[game, "episode_reward_mean"] == train["episode_reward_mean"]
        assert table.loc[game, "evaluation/episode_reward_mean"] == test["episode_reward_mean"]
        assert table.loc[game, "mean_normalized_return"] == pytest.approx(
            result["mean_normalized_return"]
        )

    out = cli("rollout", runs, "--best", "--episodes", 3, "--json", tmp_path / "r.json").stdout
    summary = json.loads((tmp_path / "r.json").read_text())
    assert [row["game"] for row in summary["episodes"]] == list(RANGES) * 3
    scores = [summary["games"][game]["normalized_return"] for game in PAIR]
    assert summary["normalized_return"] == pytest.approx(np.mean(scores))
    assert all(f"{score:.3f}" in out for score in scores)

    agent = pk.load_agent(runs)
    played = [
        (row["game"], row["level_seed"]) for row in pk.evaluate(agent, levels=[8, 3]).episodes
    ]
    assert played == [("fruitbot", 8), ("starpilot", 8), ("fruitbot", 3), ("starpilot", 3)]
    assert pk.evaluate(agent, 1, env_config={"env_name": "fruitbot"}).games is None
    assert agent.make_env(1, num_levels=1, start_level=7).reset()[1]["level_seed"] == [7]
    longer = {"stop.training_iteration": 3}
    with pk.Trainer.restore(next(runs.rglob("checkpoint_000002")), overrides=longer) as trainer:
        before, after = (each["games"]["fruitbot"] for each in (result, trainer.step()))
    assert after["episodes_total"] == before["episodes_total"] + after["episodes_this_iter"]


def test_rollout_plays_each_level_once(tmp_path, cli):
    folder = checkpoint_of(random_policy("stacked_procgen_env", 3, num_levels=2), tmp_path)
    out = cli("rollout", folder, "--levels", "0-19,512,5", "--json", tmp_path / "r.json").stdout
    summary = json.loads((tmp_path / "r.json").read_text())
    assert [row["level_seed"] for row in summary["episodes"]] == [*range(20), 512]
    assert "Episode #20: reward: 0.0 steps: 3 level: 512\n" in out
    assert summary["levels"] == "levels 0-19,512,5 in easy mode"


OLD_WRAPPER = """
    from ray.tune import registry
    from envs.procgen_env_wrapper import ProcgenEnvWrapper
    registry.register_env("old", lambda config: ProcgenEnvWrapper(config))
"""


@pytest.mark.parametrize("env", ["procgen_env_wrapper", "old"])
def test_a_chosen_level_is_that_level(env, workspace, tmp_path):
    if env == "old":
        write(workspace / "envs/old.py", OLD_WRAPPER)
    trial = make_trial(env, **TINY, env_config={"env_name": "starpilot"})
    agent = pk.load_agent(checkpoint_of(trial, tmp_path))
    rows = pk.evaluate(agent, levels=np.array([4, 2, 9]), deterministic=True).episodes
    assert len({row["length"] for row in rows}) > 1
    for level, row in zip([4, 2, 9], rows, strict=True):
        only = {"num_levels": 1, "start_level": level}
        assert [row] == pk.evaluate(agent, 1, deterministic=True, env_config=only).episodes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["5-2"], "ends before it begins"),
        (["1,,2"], "neither a level nor a range"),
        (["-3"], "neither a level nor a range"),
        (["2147483647"], "from 0 to 2147483646"),
        (["0-2000000000"], "from 1 to 1,000,000"),
        (["1", "--episodes", 3], "leave out --episodes"),
        (["1", "--config", "env_config: {num_levels: 3}"], "chooses levels too"),
        (["1", "--config", "env_config: {distribution_mode: exploration}"], "one fixed level"),
        (["1", "--env", "CartPole-v1"], "only in the kit's Procgen"),
    ],
)
def test_bad_levels_get_one_line(arguments, message, tmp_path, cli):
    folder = checkpoint_of(random_policy(), tmp_path)
    (line,) = cli("rollout", folder, "--levels", *arguments, status=2).stderr.splitlines()
    assert message in line


def test_evaluate_refuses_bad_levels(tmp_path):
    agent = pk.load_agent(checkpoint_of(random_policy(), tmp_path))
    for levels in ([], [-1], [1.0], 200, "0-9"):
        with pytest.raises(InputError, match="levels: "):
            pk.evaluate(agent, levels=levels)
    with pytest.raises(InputError, match="leave out `episodes`"):
        pk.evaluate(agent, 5, levels=[1])


def test_a_grade_trains_one_game_at_a_time(tmp_path):
    env_config = {"env_name": "all", "reduced_actions": True}
    file = write_experiments(tmp_path, a=experiment("procgen_env_wrapper", env_config=env_config))
    entry = Entry.of(file, Rules(("maze", "plunder"), "generalization", 10, 10, 1, (0,)), "commit")
    trials = entry.trials(entry.rules.games)
    assert [trial.games for trial in trials] == [["maze"], ["plunder"]]
    assert [trial.make_env([0]).action_space.n for trial in trials] == [5, 4]
