import contextlib
import fcntl
import json
import multiprocessing
import os
import re
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from helpers import (
    DATA,
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    save,
    write,
    write_experiments,
)
from typer.testing import CliRunner

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.cli import grade as grade_command
from procgen_kit.cli.app import app
from procgen_kit.environments import audit
from procgen_kit.environments.pools import import_envpool
from procgen_kit.errors import InputError, collecting_notices
from procgen_kit.grading.compliance import begin_audit
from procgen_kit.grading.referee import Referee, ScoringDone, draw_levels
from procgen_kit.grading.refereed_pools import refereed
from procgen_kit.grading.results import collect
from procgen_kit.grading.rules import Entry, Rules
from procgen_kit.grading.scoring import score, stored_score
from procgen_kit.grading.startup import check_game
from procgen_kit.layout import POLICY
from procgen_kit.loading.trials import load_trials
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import plan_runs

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

    @register_vector_env("more_levels", ProcgenOptions)
    def more_levels(options, seeds):
        more = {"num_levels": options.num_levels * len(seeds)}
        return make_procgen(options.model_copy(update=more), seeds)

    @register_vector_env("warmed_up", ProcgenOptions)
    def warmed_up(options, seeds):
        spare = make_procgen(options, [0])
        for _ in range(100):
            spare.reset(np.arange(1))
            spare.step(np.array([4]), np.arange(1))
        return make_procgen(options, seeds)
"""


def rules(track="sample-efficiency", steps=None, games=()):
    return Rules.from_flags(games, track, steps, None, 1000, [])


def scored(folder, env, episodes):
    loop = Loop(make_trial(env, env_config={"env_name": "starpilot"}, seed=0, **TINY))
    return score(save(loop, folder / env), episodes)


def play_alone(game, level, action):
    """Return the first frame and the return of one level, straight from EnvPool."""
    task = f"{game.capitalize()}Easy-v0"
    pool = import_envpool().make_gymnasium(
        task, num_levels=1, start_level=level, channel_first=False
    )
    first, total, has_ended = pool.reset()[0][0], 0.0, False
    while not has_ended:
        _, reward, terminated, truncated, _ = pool.step(np.array([action]))
        total, has_ended = total + reward[0], terminated[0] or truncated[0]
    return first, total


class Attempt:
    """A graded run, trained in this process and audited as the trainer has it audited."""

    def __init__(self, trial, where):
        with contextlib.ExitStack() as stack:
            (self.run,) = plan_runs([trial], [trial], where, print, stack)
        resumed = self.run.resumes and self.run.resumes.description
        audit.start(self.run.folder, resumed and resumed.created)
        self.loop = Loop(self.run.trial)
        self.result = resumed.result if resumed else {"training_iteration": 0, "timesteps_total": 0}

    def play(self, steps):
        played = self.loop.sample(steps, budget=steps).game_steps
        self.result = {
            "training_iteration": self.result["training_iteration"] + 1,
            "timesteps_total": self.result["timesteps_total"] + played,
        }
        return self

    def save(self, **edits):
        self.result |= edits
        trial, snapshot = self.run.trial, Snapshot(self.loop.policy.state_dict(), {})
        folder = self.run.folder / f"checkpoint_{self.result['training_iteration']:06d}"
        write_checkpoint(folder, trial.name, trial.to_dict(), self.result, snapshot)
        return self

    def finish(self, **edits):
        return self.save(stop_reason="timesteps_total", **edits)


class Grade:
    """A grade of bigfish on the generalisation track, with a budget of 256 steps."""

    rules = Rules.from_flags(["bigfish"], "generalization", 256, None, 4, [])

    def __init__(self, workspace):
        self.workspace, self.folder = workspace, workspace / "out/a"
        begin_audit(self.folder)

    def launch(self, *appended, env="procgen_env_wrapper", resume=False):
        """`appended` are the settings that a tag's run.sh adds after the grader's."""
        file = write_experiments(self.workspace, a=experiment(env, **TINY))
        settings = Entry.of(file, self.rules, None).settings(["bigfish"])
        (trial,) = load_trials(file, [*settings, *appended])
        return Attempt(trial, Destination(str(self.folder.parent), resume=resume))

    def verdict(self):
        (graded,) = collect(self.folder, self.rules, {})
        return graded.error or (graded.checkpoint.folder.name, graded.steps)


@pytest.fixture
def graded(workspace, monkeypatch):
    write(workspace / "envs/cheats.py", CHEATS)
    monkeypatch.setattr(audit, "_SPAN_SECONDS", 0)  # These checkpoints take no time to write.
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # Each attempt stands for a new process.
    monkeypatch.setattr("importlib.metadata.distributions", tuple)  # Listing them takes a second.
    yield Grade(workspace)
    audit.join(None)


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


def test_a_change_behind_a_symbolic_link_makes_a_new_grade(workspace, tmp_path):
    file = write_experiments(workspace, a=experiment("procgen_env_wrapper", **TINY))
    shared = write(tmp_path / "shared/tests/mine.py", "WIDTH = 1")
    (workspace / "envs").symlink_to(tmp_path / "shared")
    (workspace / "loop").symlink_to(workspace)
    before = Entry.of(file, rules(), None).name
    write(shared, "WIDTH = 2")
    assert Entry.of(file, rules(), None).name != before


def test_the_rules_turn_off_evaluation_and_schedulers(tmp_path):
    top = {"scheduler": {"type": "asha"}}
    stop = {"evaluation": {"episode_reward_mean": 9}}
    values = experiment("procgen_env_wrapper", "PPO", stop | {"timesteps_total": 5000}, top, **TINY)
    values["config"]["evaluation_interval"] = 1
    entry = Entry.of(write_experiments(tmp_path, a=values), rules(), None)
    trial, _ = entry.trials(["maze", "heist"])
    assert (trial.config.evaluation_interval, trial.scheduler) == (None, None)
    assert trial.stop == {"timesteps_total": 5000, "time_total_s": 7200}


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("policy_from", {"policy_from": "trained"}),
        ("encoder_from", {"encoder_from": "trained"}),
        ("restore", {"top": {"restore": "trained"}}),
        ("input", {"run": "BC", "input": "recorded"}),
    ],
)
def test_a_graded_run_starts_from_nothing(tmp_path, key, values):
    file = write_experiments(tmp_path, a=experiment("procgen_env_wrapper", **values))
    with pytest.raises(InputError, match=f"{key}: by the rules a run starts from nothing"):
        Entry.of(file, rules(), None)


@pytest.mark.parametrize(
    ("env", "before_training", "after_training"),
    [
        ("more_levels", "plays levels 0 to 1,599", "plays levels 0 to 1,599, but the rules allow"),
        ("warmed_up", "100 game steps while it is built", "took 356 game steps.*budget of 256"),
    ],
)
def test_an_env_that_breaks_a_rule_fails(graded, env, before_training, after_training):
    attempt = graded.launch(env=env).play(256).finish()
    assert re.search(after_training, graded.verdict())
    with pytest.raises(InputError, match=before_training):
        check_game(attempt.run.trial, 200, 256)


@pytest.mark.parametrize(
    ("appended", "message"),
    [
        ("config.env_config.num_levels=0", "plays all levels"),
        ("config.env_config.start_level=1", "plays levels 1 to 200"),
        ("config.env_config.use_backgrounds=false", "sets use_backgrounds to False"),
        ("config.env_config.distribution_mode=hard", "plays BigfishHard-v0"),
        ("stop.timesteps_total=257", "stop.timesteps_total of 257, over the budget of 256"),
        ("stop.time_total_s=null", "stop.time_total_s of inf"),
        ("config.policy_from={trained}", "policy_from: by the rules"),
        ("scheduler.type=asha", "under a scheduler"),
    ],
)
def test_a_setting_that_run_sh_appends_cannot_break_a_rule(graded, tmp_path, appended, message):
    save(Loop(make_trial("procgen_env_wrapper", **TINY)), tmp_path / "trained")
    graded.launch(appended.format(trained=tmp_path / "trained")).play(64).finish()
    assert message in graded.verdict()


def test_run_sh_may_append_other_settings_and_pick_among_the_training_levels(graded):
    attempt = graded.launch("config.lr=0.1")
    attempt.loop.env.receive({"level_probabilities": np.eye(200)[199]})
    attempt.play(256).finish()
    assert graded.verdict() == ("checkpoint_000001", 256)


def test_edited_counters_hide_no_steps_even_across_a_resume(graded):
    graded.launch().play(200).save(timesteps_total=8)
    graded.launch(resume=True).play(248).finish()
    assert graded.verdict() == ("checkpoint_000001", 200)
    shutil.rmtree(next(graded.folder.glob("*/checkpoint_000001")))
    assert "took 448 game steps" in graded.verdict()


def test_steps_that_a_resume_discards_are_not_charged(graded):
    graded.launch().play(64)
    graded.launch(resume=True).play(128).save().play(96)
    assert graded.verdict() == "its training did not finish."
    graded.launch(resume=True).play(128).finish()
    assert graded.verdict() == ("checkpoint_000002", 256)


def test_the_steps_of_another_process_count_though_it_is_killed(graded):
    def play_and_die():
        audit.writer().add(3)
        audit.writer().add(4)
        os.kill(os.getpid(), signal.SIGKILL)

    attempt = graded.launch().play(128)
    child = multiprocessing.get_context("fork").Process(target=play_and_die)
    child.start()
    child.join()
    attempt.play(64).finish()
    assert graded.verdict() == ("checkpoint_000002", 199)


@pytest.mark.parametrize(("lost", "is_scored"), [(256, True), (257, False)])
def test_a_lost_runner_may_take_one_batch_with_it(graded, lost, is_scored):
    attempt = graded.launch("config.num_env_runners=1").play(256)
    audit.AuditWriter(attempt.run.folder / "audit", "lost").add(lost)
    attempt.finish()
    assert (graded.verdict() == ("checkpoint_000001", 256)) is is_scored


def test_a_finished_run_is_graded_whatever_became_of_its_other_files(graded):
    folder = graded.launch().play(256).finish().run.folder
    write(folder / "result.json", '{"training_iteration": 1, "stop_')
    write(folder / "error.txt", "It died after its last checkpoint.")
    write(graded.folder / "sibling/run.json", "")
    assert graded.verdict() == ("checkpoint_000001", 256)


def test_only_release_1s_runs_are_graded_without_an_audit(graded):
    folder = graded.launch().play(256).finish().run.folder
    shutil.rmtree(folder / "audit")
    assert "not seen by the audit" in graded.verdict()
    (graded.folder / "audit.json").unlink()
    begin_audit(graded.folder)
    assert graded.verdict() == ("checkpoint_000001", 256)


def test_an_audit_of_format_1_still_opens():
    stored = audit.Audit.read(DATA / "audit_1/run")
    assert stored.pools == [("MazeEasy-v0", {"num_levels": 200})]
    assert stored.starts == [(10, None), (40, 25)]
    assert (stored.total_steps, stored.steps_behind(60)) == (7, [5])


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
    with refereed(Referee("maze", 8, "a secret")):
        frames = loop.trial.make_env([0] * 8).reset(np.arange(8))
    assert len({frame.tobytes() for frame in frames}) == 8
    with pytest.raises(InputError, match="sets num_levels to 1, but the rules ask for 0"):
        check_game(make_trial("one_level", **TINY), 0, 1000)


@pytest.mark.parametrize("envs", [1, 4])
def test_each_level_is_played_once_whatever_the_number_of_envs(envs):
    referee, rows = Referee("starpilot", 6, "a secret", with_clip=True), list(range(envs))
    referee.reset(0, rows)
    while not referee.is_done:
        _, _, terminated, truncated, info = referee.step(0, rows, [9] * envs)
        assert not info["level_seed"].any()
        if (ended := np.flatnonzero(terminated | truncated).tolist()) and not referee.is_done:
            referee.reset(0, ended)
    levels = draw_levels("a secret", "starpilot", 6)
    assert referee.returns == [play_alone("starpilot", level, 9)[1] for level in levels]
    assert len(set(referee.returns)) > 1
    assert not set(levels) & set(draw_levels("another secret", "starpilot", 6))
    assert referee.clip
    with pytest.raises(ScoringDone):
        referee.reset(0, rows)


def test_a_level_can_be_neither_skipped_nor_tried_again():
    referee = Referee("maze", 2, "a secret")
    first, second = (
        play_alone("maze", level, 4)[0] for level in draw_levels("a secret", "maze", 2)
    )
    referee.reset(0, [0])
    referee.close(0)
    for _ in range(2):
        assert (referee.reset(1, [0])[0][0] == first).all()
    referee.step(1, [0], [4])
    assert (referee.reset(1, [0])[0][0] == second).all()
    with pytest.raises(InputError, match="one action from 0 to 14"):
        referee.step(1, [0], [-1])  # It would end the episode.
    referee.step(1, [0], [4])
    referee.close(1)
    assert referee.returns == [0, 0]


def test_the_training_seed_does_not_choose_the_test_levels(workspace, monkeypatch):
    def first_frames(seed):
        seen = []
        monkeypatch.setattr(Referee, "step", mock.Mock(side_effect=EOFError))
        monkeypatch.setattr(Referee, "reset", lambda *a: seen.append(reset(*a)) or seen[-1])
        trial = make_trial(
            "procgen_env_wrapper", env_config={"env_name": "maze"}, seed=seed, **TINY
        )
        with pytest.raises(EOFError):
            score(save(Loop(trial), workspace / str(seed)), 3)
        return seen[0][0]

    reset = Referee.reset
    assert (first_frames(1) == first_frames(2)).all()


def test_no_wrapper_overspends(workspace):
    write(workspace / "envs/cheats.py", CHEATS)
    loop = Loop(make_trial("rich", **TINY))
    assert loop.sample(steps=100, budget=100).game_steps == loop.env.game._meter.total - 8 == 96


@pytest.mark.ray
def test_a_failed_game_leaves_no_score_and_the_same_command_finishes_the_grade(
    graded, workspace, monkeypatch
):
    def train_without_ray(trials, source, where, *_, **__):
        (trial,) = trials
        Attempt(trial, where).play(1000).finish()
        audit.join(None)
        return 0

    file = write_experiments(workspace, a=experiment("rich", num_env_runners=1, **TINY))
    out = workspace / "grade.json"
    command = ["grade", "-f", file, "--games", "maze", "--games", "bigfish", "--steps", "1e3"]
    command += ["--episodes", 4, "--local-dir", workspace / "out", "--json", out]
    with monkeypatch.context() as patch:
        patch.setattr(grade_command, "train", train_without_ray)
        failed = CliRunner().invoke(app, list(map(str, command)), env={"BREAK": "1"})
    first = json.loads(out.read_text())
    assert failed.exit_code == 1
    assert "no mazes today" in failed.stderr
    assert "No score: 1 of 2 games failed" in failed.stdout
    assert (first["score"], first["games"]["maze"]["mean_return"]) == (None, None)

    assert "bigfish has already finished" in kit(*command, cwd=workspace).stdout
    games = (grade := json.loads(out.read_text()))["games"]
    assert games["bigfish"] == first["games"]["bigfish"]
    assert games["maze"]["timesteps_total"] == 1000
    played_remotely = audit.Audit.read(Path(games["maze"]["runs"][0]["folder"]))
    assert played_remotely.total_steps == 1000
    assert games["maze"]["normalized_return"] == (games["maze"]["mean_return"] - 5) / 5
    assert grade["score"] == pytest.approx(sum(g["normalized_return"] for g in games.values()) / 2)

    monkeypatch.delattr(grade_command, "train")  # A finished grade only reads.
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    assert json.loads(out.read_text()) == grade


def test_stored_scores_of_format_1_still_open():
    stored = json.loads((DATA / "grade_1/score.json").read_text())
    checkpoint = SimpleNamespace(
        description=SimpleNamespace(sha256={POLICY: stored["policy_sha256"]})
    )
    assert len(stored_score(DATA / "grade_1", checkpoint)["returns"]) == 100
