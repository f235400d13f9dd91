import json
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    DATA,
    ROOT,
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    run,
    save,
    write,
    write_experiments,
)
from processes import wait_for

from procgen_kit.checkpoints.checkpoint import POLICY
from procgen_kit.errors import InputError, collecting_notices
from procgen_kit.grading.competition import Competition
from procgen_kit.grading.referee import Referee
from procgen_kit.grading.rules import Entry, Rules
from procgen_kit.grading.scoring import check_game, score, stored_score

TINY = SMALL_PPO | {"model": {"conv_filters": [[2, 8, 8]]}}
CHEATS = """
    import os
    import numpy as np
    from envs.procgen_env_wrapper import ProcgenOptions, make_procgen
    from procgen_kit.api import Simulator, VectorWrapper, register_vector_env

    class Rich(Simulator):
        # Keeps the game to itself, pays a hundredfold, hides its ends and plays each move twice.
        def __init__(self, game):
            super().__init__(game.num_envs, game.observation_space, game.action_space)
            self.game, self.reset = game, game.reset

        def reset(self, rows): ...

        def simulate(self, actions, rows):
            self.game.step(actions, rows)
            step, never = self.game.step(actions, rows), np.zeros(len(rows), bool)
            return step._replace(rewards=100 * step.rewards + 1, terminated=never, truncated=never)

    @register_vector_env("rich", ProcgenOptions)
    def rich(options, seeds):
        if options.env_name == "maze" and os.environ.get("BREAK"):
            raise ValueError("no mazes today")
        return Rich(make_procgen(options, seeds))

    @register_vector_env("one_level", ProcgenOptions)
    def one_level(options, seeds):
        return make_procgen(options.model_copy(update={"num_levels": 1}), seeds)

    @register_vector_env("pinned", ProcgenOptions)
    def pinned(options, seeds):
        probe = make_procgen(options, [0])
        probe.reset(np.arange(1))
        probe.close()
        return make_procgen(options, [7] * len(seeds))

    class Choosy(VectorWrapper):
        def reset(self, rows):
            for _ in range(9):
                self.env.reset(rows)
            return self.env.reset(rows)

    @register_vector_env("choosy", ProcgenOptions)
    def choosy(options, seeds):
        return Choosy(make_procgen(options, seeds))
"""


def rules(track="sample-efficiency", steps=None, games=()):
    return Rules.from_flags(games, track, steps, None, 1000, [])


def scored(folder, env, episodes):
    loop = Loop(make_trial(env, env_config={"env_name": "starpilot"}, seed=0, **TINY))
    return score(save(loop, folder / env), episodes)


def test_the_defaults_are_the_competitions_and_override_the_file(tmp_path):
    easier = {"num_levels": 1, "use_backgrounds": False, "distribution_mode": "hard"}
    config = TINY | {"env_config": easier, "evaluation_config": {"env_config": {"num_levels": 1}}}
    file = write_experiments(tmp_path, a=experiment("procgen_env_wrapper", **config))
    with collecting_notices() as notices:
        entry = Entry.of(file, rules("generalization"), None)
    trials = entry.trials(entry.rules.games)
    assert len({trial.config.env_config["env_name"] for trial in trials}) == 16
    assert trials[0].stop == {"timesteps_total": 8_000_000, "time_total_s": 7200}
    in_rollout = trials[0].for_rollout({}).config.env_config
    assert [in_rollout[key] for key in easier] == [200, True, "easy"]
    assert "use_backgrounds" in notices[0]


def test_changed_code_or_rules_make_a_new_grade(workspace):
    file = write_experiments(workspace, a=experiment("procgen_env_wrapper", **TINY))
    names = [Entry.of(file, each, None).name for each in (rules(), rules(), rules(steps=5))]
    write(workspace / "utils/mine.py", "WIDTH = 1")
    assert names[0] == names[1]
    assert len({*names, Entry.of(file, rules(), None).name}) == 3


def test_an_upgrade_does_not_rename_a_grade(tmp_path):
    def name(**config):
        file = write_experiments(tmp_path, a=experiment("procgen_env_wrapper", **config))
        return Entry.of(file, rules(), "a commit").name

    assert name() == "a-sample-efficiency-d6ca0d42", "mark a new option as Added"
    assert name(muon=True) != name()


def test_no_wrapper_inflates_the_score(workspace):
    write(workspace / "envs/cheats.py", CHEATS)
    honest, rich, choosy = (
        scored(workspace, e, 24) for e in ("procgen_env_wrapper", "rich", "choosy")
    )
    assert len(honest["returns"]) == len(rich["returns"]) == 24
    assert honest["normalized_return"] == pytest.approx((honest["mean_return"] - 2.5) / 61.5)
    assert 0.3 < honest["mean_return"] < 4
    assert 0.3 < rich["mean_return"] < 4
    assert choosy["returns"] == honest["returns"]
    loop = Loop(make_trial("pinned", env_config={"env_name": "maze"}, **TINY))
    with Referee("maze", 0).watching():
        env = loop.trial.make_env([0] * 8)
        env.reset(np.arange(8))
    assert len(set(env._meter.level_seeds)) == 8
    with pytest.raises(InputError, match="sets num_levels to 1, but the rules ask for 0"):
        check_game(make_trial("one_level", **TINY), 0)


def test_no_wrapper_overspends(workspace):
    write(workspace / "envs/cheats.py", CHEATS)
    loop = Loop(make_trial("rich", **TINY))
    assert loop.sample(steps=100, budget=100).game_steps == loop.env.game._meter.total - 8 == 96


def test_a_failed_game_leaves_no_score_and_the_same_command_finishes_the_grade(workspace):
    write(workspace / "envs/cheats.py", CHEATS)
    file, out = write_experiments(workspace, a=experiment("rich", **TINY)), workspace / "grade.json"
    command = ["grade", "-f", file, "--games", "maze", "--games", "bigfish", "--steps", "1e3"]
    command += ["--episodes", 4, "--local-dir", "out", "--json", out]
    failed = kit(*command, cwd=workspace, env={"BREAK": 1}, status=1)
    first = json.loads(out.read_text())
    assert "no mazes today" in failed.stderr
    assert "No score: 1 of 2 games failed" in failed.stdout
    assert (first["score"], first["games"]["maze"]["mean_return"]) == (None, None)

    assert "bigfish has already finished" in kit(*command, cwd=workspace).stdout
    games = (grade := json.loads(out.read_text()))["games"]
    assert games["bigfish"] == first["games"]["bigfish"]
    assert games["maze"]["timesteps_total"] == 1000
    assert games["maze"]["normalized_return"] == (games["maze"]["mean_return"] - 5) / 5
    assert grade["score"] == pytest.approx(sum(g["normalized_return"] for g in games.values()) / 2)


def test_a_pushed_tag_is_graded_through_its_own_run_sh(tmp_path):
    bare, mine, mark = tmp_path / "our course.git", tmp_path / "mine", tmp_path / "mark"
    write_experiments(mine, a=experiment("procgen_env_wrapper", **TINY))
    script = (
        (ROOT / "run.sh").read_text().replace("experiments/procgen-starter-example", "experiment")
    )
    write(
        mine / "run.sh", script.replace("set -euo", f'echo "$AICROWD_IS_GRADING" >{mark}; set -euo')
    )
    shutil.copy(ROOT / "train.py", mine)
    git = ["git", "-c", "user.name=A | <b>", "-c", "user.email=a@example.org", "-C", mine]
    run(["git", "init", "--bare", bare])
    for words in (["init"], ["add", "."], ["commit", "-m", "a"], ["tag", "submission-a|b"]):
        run([*git, *words])
    write(mine / "experiment.yaml", "broken")
    for words in (["commit", "-am", "b"], ["tag", "submission-broken"], ["tag", "submission-same"]):
        run([*git, *words])

    flags = ("--games", "bigfish", "--steps", 256, "--episodes", 2)
    assert "no sandbox" in kit("host", bare, *flags).stderr
    assert "Queued" in run([*git, "push", "--tags", bare]).stderr
    assert not any(bare.glob("competition/grades/*.json"))  # The push has not waited.

    def settled():
        time.sleep(1)
        board = bare / "competition/leaderboard.json"
        entries = json.loads(board.read_text())["submissions"] if board.exists() else []
        return all(entry["status"] != "waiting" for entry in entries) and entries

    good, broken = wait_for(settled, 400)
    assert (good["rank"], good["tag"], good["status"]) == (1, "submission-a|b", "graded")
    assert (broken["rank"], broken["tag"], broken["status"]) == (
        None,
        "submission-broken",
        "failed",
    )
    assert mark.read_text() == "1\n"
    lines = (bare / "competition/leaderboard.md").read_text().splitlines()[2:]
    assert [line.count("|") for line in lines] == [7] * 4
    with pytest.raises(InputError, match="graded under other rules"):
        Competition(bare).install(["--steps=1"])


def test_stored_grades_of_format_1_still_open(tmp_path):
    stored = json.loads((DATA / "grade_1/score.json").read_text())
    checkpoint = SimpleNamespace(
        description=SimpleNamespace(sha256={POLICY: stored["policy_sha256"]})
    )
    assert len(stored_score(DATA / "grade_1", checkpoint)["returns"]) == 100

    run(["git", "init", "--bare", tmp_path])
    grade = json.loads((DATA / "grade_1/grade.json").read_text())
    write(tmp_path / f"competition/grades/{'0' * 40}.json", json.dumps(grade))
    (entry,) = Competition(tmp_path).standings()
    assert (entry["rank"], entry["score"]) == (1, grade["games"]["coinrun"]["normalized_return"])
