import csv
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import time
from datetime import datetime

import psutil
import pytest
import yaml
from helpers import DATA, KIT, ROOT, SMALL_PPO, experiment, run, write
from processes import wait_for
from sandboxes import needs_bubblewrap

from procgen_kit.errors import InputError
from procgen_kit.grading import sandbox
from procgen_kit.grading.results import GradedRun, summarize
from procgen_kit.grading.rules import Rules
from procgen_kit.hosting import intake, release_1, worker
from procgen_kit.hosting.competition import Competition, Status
from procgen_kit.hosting.configuration import configure, parse_deadline
from procgen_kit.hosting.publishing import publish
from procgen_kit.hosting.roster import Entrant, read_roster
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.submission.status import StatusReport

HOSTILE = "=<script>alert(1)</script> & [red]Co"
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIDummy"
TINY = SMALL_PPO | {"model": {"conv_filters": [[2, 8, 8]]}, "seed": 7}


def git(folder, *words, status=0, env=None):
    return run(["git", *words], cwd=folder, status=status, env=env).stdout.strip()


@pytest.fixture(autouse=True)
def _author(monkeypatch):
    for who in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{who}_NAME", "An Entrant")
        monkeypatch.setenv(f"GIT_{who}_EMAIL", "entrant@example.org")


def clone_for(competition, entrant):
    (folder := competition.root.parent / entrant).mkdir()
    git(folder, "init", "-b", "main")
    url = next(competition.url(each) for each in competition.entrants() if each.id == entrant)
    git(folder, "remote", "add", "aicrowd", url)
    return folder


def push(folder, name, commit=True):
    if commit:
        git(folder, "add", ".")
        git(folder, "commit", "--allow-empty", "-m", "Work")
    git(folder, "tag", "--force", "-am", "A tag", f"submission-{name}")
    git(folder, "push", "--force", "aicrowd", "main", f"refs/tags/submission-{name}")


@pytest.fixture
def course(tmp_path):
    """A competition that needs no bubblewrap."""
    entrants = [Entrant("ada", "Ada", ssh_key=KEY), Entrant("bo", "Bo")]
    rules = {"games": ["maze", "heist"], "episodes": 4}
    return configure(tmp_path / 'Bo\'s "course"', entrants, rules, {}, {"is_confined": False})


def outcomes(competition):
    intake.poll(competition)
    return [(each.tag[11:], each.detail or each.status) for each in competition.submissions()]


def give_grade(competition, entrant, tag, maze, heist):
    competition.receive(entrant, tag, tag, time.time())
    runs = []
    for game, returns, low in (("maze", maze, 5), ("heist", heist, 3.5)):
        mean = statistics.fmean(returns)
        score = {"mean_return": mean, "normalized_return": (mean - low) / (10 - low)}
        runs.append(GradedRun(game, 0, score=score | {"returns": returns, "timesteps_total": 1}))
    competition.start(submission := competition.queue()[-1], time.time())
    rules = Rules.from_flags(**competition.settings().rules)
    competition.update(submission, Status.graded, "", summarize(runs, rules))
    return submission


def table(file):
    return list(csv.DictReader(file.open(encoding="utf-8-sig", newline="")))


@needs_bubblewrap
def test_a_whole_competition(tmp_path, cli, monkeypatch):
    git(tmp_path, "init", "--bare", "elsewhere.git")
    roster = write(tmp_path / "roster.csv", f"Name,Repo\n{HOSTILE},\nBroken,elsewhere.git\nHangs,")
    flags = ("--games", "bigfish", "--steps", 256, "--episodes", 4, "--time-limit", 600)
    cli("host", root := tmp_path / "our course", "--roster", roster, *flags)
    competition, folders = Competition(root), {}
    monkeypatch.setenv("DUMMY_HOST_TOKEN", "dummy")
    probes = f"""echo "SEEN ${{DUMMY_HOST_TOKEN:-no}} $(ls '{root}/private' | xargs)" """
    probes += """; echo "in the way of the grader's own folder" >"$3/../scores" """
    when_training = {
        "script-alert-1-script-red-co": f'set -- "$@" --in-process; {probes}',
        "broken": "echo 'No module named my_model' >&2; exit 1",
        "hangs": "echo 'Now hanging'; sleep 3600",
    }
    for name, script in when_training.items():
        folders[name] = folder = clone_for(competition, name)
        values = experiment("procgen_env_wrapper", stop={"timesteps_total": 1000}, **TINY)
        write(folder / "a.yaml", yaml.safe_dump({"a": values}))
        text = (ROOT / "run.sh").read_text().replace("experiments/procgen-starter-example", "a")
        write(folder / "run.sh", text.replace("set -euo", f"{script}\nset -euo")).chmod(0o755)
        for file in ("train.py", "aicrowd.json", "requirements.txt"):
            shutil.copy(ROOT / file, folder)
        git(folder, "add", ".")
        git(folder, "commit", "-m", "Start")
        use_workspace(folder)
        cli("submit", "v1")
    good = folders["script-alert-1-script-red-co"]
    intake.poll(competition)
    assert "2 ahead of it" in cli("status").stdout
    assert cli("queue", root).stdout.count("waiting") == 3

    def clock():
        """Lets the budget and the start-up limit pass at once, when the entry hangs."""
        log = competition.log_file(competition.find("Hangs", "v1"))
        return time.monotonic() + 901 * (log.exists() and "Now hanging" in log.read_text())

    monkeypatch.setattr(sandbox, "monotonic", clock)
    cli("leaderboard", root, "--grade")
    assert not [p for p in psutil.Process().children(recursive=True) if p.name() == "bwrap"]
    winner, broken, hangs = competition.submissions()
    assert [each.status for each in (winner, broken, hangs)] == ["graded", "failed", "failed"]
    assert winner.grade["games"]["bigfish"]["timesteps_total"] == 256
    assert "SEEN no runs scratch\n" in competition.log_file(winner).read_text()

    def status(folder):
        use_workspace(folder)
        return cli("status").stdout

    assert f"{HOSTILE}, rank 1 of 1" in (said := status(good))
    assert f"{winner.score:.3f} ± " in said
    assert "my_model" not in said
    assert "No module named my_model" in status(folders["broken"])
    assert "training was still running after 900 s" in status(folders["hangs"])
    git(folders["hangs"], "fetch", "aicrowd", "+refs/*:refs/all/*")
    git(folders["hangs"], "cat-file", "-e", winner.commit, status=1)

    page = (root / "site/index.html").read_text()
    assert "<script>" not in page
    assert page.index("&lt;script&gt;") < page.index("Broken") < page.index("Hangs")
    assert competition.settings().level_seed not in page + said
    assert b"ftyp" in (root / f"site/clips/{winner.key}-bigfish.mp4").read_bytes()[:12]
    rows = table(root / "private/leaderboard.csv")
    assert [(row["rank"], row["entrant"]) for row in rows][:2] == [
        ("1", f"'{HOSTILE}"),
        ("", "Broken"),
    ]

    # A kill after the rollout leaves the entry running. It is finished without running it again.
    competition._query("UPDATE submissions SET status = 'running' WHERE id = ?", winner.id)
    monkeypatch.delattr(sandbox.Sandbox, "stage")
    cli("leaderboard", root, "--grade")
    assert [each.grade for each in competition.submissions()] == [
        each.grade for each in (winner, broken, hangs)
    ]


@needs_bubblewrap
def test_a_killed_host_leaves_no_process_and_loses_no_submission(course, cli):
    cli("host", course.root, "--sandbox")
    write((ada := clone_for(course, "ada")) / "run.sh", "echo Sourced; sleep 3600")
    push(ada, "v1")

    def times_started():
        logs = course.root.glob("private/logs/*.log")
        return sum(log.read_text().count("Sourced") for log in logs)

    with subprocess.Popen([*KIT, "serve", course.root], cwd=ROOT) as host:
        try:
            wait_for(times_started, 200)
            assert "start-up" in cli("queue", course.root).stdout
            assert "another process" in cli("leaderboard", course.root, "--grade", status=2).stderr
            confined = psutil.Process(host.pid).children(recursive=True)
        finally:
            host.send_signal(signal.SIGKILL)

    def have_ended():
        return not any(each.is_running() and each.status() != "zombie" for each in confined)

    wait_for(have_ended, 60)
    assert "interrupted" in cli("queue", course.root).stdout

    def cancel_when_running_again(competition, submission):
        if times_started() == 2:
            competition.cancel(submission)
        return is_running(competition, submission)

    is_running = Competition.is_running
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Competition, "is_running", cancel_when_running_again)
        assert "stopped by the host" in cli("leaderboard", course.root, "--grade").stdout
    ((status, starts),) = [(each.status, each.starts) for each in course.submissions()]
    assert (status, starts) == ("cancelled", 2)
    assert not any(course.private.glob("scratch/*"))


def test_an_entry_that_keeps_killing_the_host_goes_last(course):
    for name in ("ada", "bo"):
        course.receive(name, "submission-v1", name, time.time())
    order = []
    for _ in range(4):
        course.start(first := course.queue()[0], time.time())
        order.append(first.entrant)
    assert order == ["ada", "ada", "ada", "bo"]


def test_moved_repeated_and_odd_tags(course):
    ada = clone_for(course, "ada")
    push(ada, "v1")
    intake.poll(course)
    first = git(ada, "rev-parse", "HEAD")
    push(ada, "again", commit=False)
    push(ada, "v1")
    push(ada, odd := "a\u00a0b/<i>\u2028")
    git(ada, "tag", "submission-tree", "HEAD^{tree}")
    git(ada, "push", "aicrowd", "submission-tree")
    expected = [
        ("v1", "waiting"),
        ("again", "this commit was already submitted as submission-v1."),
        ("v1", f"the tag was moved, and its first commit, {first[:10]}, stands. Use a new tag."),
        (odd, "waiting"),
        ("tree", "it tags a tree, not a commit."),
    ]
    assert outcomes(course) == expected
    shutil.rmtree(course.root / "repositories/ada.git/refs/tags")
    assert outcomes(course) == expected
    assert git(course.mirror("ada"), "for-each-ref", "--points-at", first, "refs/received")


def test_a_commit_with_a_submodule_fails_though_pushed_without_submit(course):
    (ada := clone_for(course, "ada")).joinpath("vendor").mkdir()
    git(ada, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    push(ada, "v1")
    worker.Worker(course, print).run(forever=False)
    assert outcomes(course)[0][1].startswith("vendor: is a submodule")


def test_the_deadline_goes_by_the_hosts_clock_even_while_it_is_not_polling(
    course, cli, monkeypatch
):
    ada = clone_for(course, "ada")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2099-01-01T00:00:00")
    push(ada, "early")
    cli("host", course.root, "--deadline", datetime.now().isoformat())
    time.sleep(0.05)  # Files are dated by a coarser clock.
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2001-01-01T00:00:00")
    push(ada, "late")
    os.utime(course.root / "repositories/ada.git/refs/tags/submission-late", (0, 0))
    early, late = outcomes(course)
    assert (early, late[1][:27]) == (("early", "waiting"), "it came after the deadline,")
    cli("regrade", course.root, "Ada", "late")
    assert outcomes(course)[1] == ("late", "waiting")
    assert datetime.fromtimestamp(parse_deadline("2030-06-30")).hour == 23
    assert parse_deadline("1970-01-01 02:00+01:00") == 3600
    assert "should be like" in cli("host", course.root, "--deadline", "friday", status=2).stderr


def test_the_quota_is_per_entrant_and_renews_each_day(course, cli):
    cli("host", course.root, "--daily-quota", 1)
    course.receive("ada", "submission-yesterday", "a", time.time() - 90_000)
    ada, bo = clone_for(course, "ada"), clone_for(course, "bo")
    for folder, name in ((ada, "a"), (ada, "b"), (bo, "c")):
        push(folder, name)
    found = dict(outcomes(course))
    assert [found["a"], found["b"][:20], found["c"]] == [
        "waiting",
        "the quota of 1 a day",
        "waiting",
    ]


@pytest.fixture
def over_ssh(tmp_path, monkeypatch):
    """Stands for ssh and sshd: runs the forced command if there is one, or else git's own."""
    script = 'export SSH_ORIGINAL_COMMAND="$2"; exec sh -c "${FORCED_COMMAND:-$2}"'
    write(tmp_path / "ssh", f"#!/bin/sh\n{script}").chmod(0o755)
    monkeypatch.setenv("GIT_SSH", str(tmp_path / "ssh"))
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    monkeypatch.delenv("GIT_SSH_COMMAND", raising=False)


def test_an_ssh_key_opens_only_its_own_repository(course, over_ssh, monkeypatch):
    (line,) = (course.root / "authorized_keys").read_text().splitlines()
    options, _, owner = line.partition(f'" {KEY} ')
    assert (options[:18], owner) == ('restrict,command="', "ada")
    monkeypatch.setenv("FORCED_COMMAND", options[18:].replace('\\"', '"'))
    push(clone_for(course, "bo"), "bos")
    ada = clone_for(course, "ada")
    git(ada, "remote", "set-url", "aicrowd", f"localhost:{course.root}/repositories/bo.git")
    push(ada, "adas")
    assert "bos" not in git(ada, "ls-remote", "aicrowd")
    assert outcomes(course) == [("bos", "waiting"), ("adas", "waiting")]
    assert course.submissions("ada")[0].tag == "submission-adas"
    assert "Only git" in run([os.environ["GIT_SSH"], "localhost", "id"], status=1).stderr


def test_a_url_is_polled_and_a_bad_repository_holds_up_nobody(course, over_ssh, tmp_path, cli):
    git(tmp_path, "init", "--bare", "forge.git")
    gone = Entrant("bo", "Bo", f"ssh://bo:hunter2@localhost{tmp_path}/gone.git")
    course.enrol([Entrant("ada", "Ada", f"localhost:{tmp_path}/forge.git"), gone])
    use_workspace(ada := clone_for(course, "ada"))
    assert "no report yet" in cli("status", status=1).stderr
    intake.poll(course)
    polled, before = course.last_polled("ada"), git(ada, "ls-remote", "aicrowd")
    push(ada, "v1")
    assert "has not seen it yet" in cli("status").stdout
    assert outcomes(course) == [("v1", "waiting")]
    assert course.submissions()[0].received == polled
    assert before not in git(ada, "ls-remote", "aicrowd")
    assert "0 ahead of it" in cli("status", "v1").stdout
    said = cli("queue", course.root).stderr
    assert "Bo: ssh://***@localhost" in said
    assert "hunter2" not in said


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give a folder away")
def test_a_local_repository_of_another_user_is_not_touched(course):
    push(clone_for(course, "ada"), "v1")
    os.chown(course.root / "repositories/ada.git", 12345, 12345)
    assert outcomes(course) == []
    assert "belongs to another user" in course.problems()["Ada"]


def test_entrants_are_ranked_by_their_best_entry_with_intervals(course, cli):
    course.enrol([*course.entrants(), Entrant("cy", "Cy"), Entrant("di", "Di")])
    give_grade(course, "ada", "submission-best", [10, 10, 10, 0], [0, 10, 0, 10])
    give_grade(course, "ada", "submission-worse", [0] * 4, [0] * 4)
    give_grade(course, "bo", "submission-v1", [10] * 4, [10] * 4)
    give_grade(course, "cy", "submission-v1", [0] * 4, [0] * 4)
    found = [(each.entrant.id, each.rank, each.possible_ranks) for each in publish(course)]
    assert found == [("bo", 1, (1, 2)), ("ada", 2, (1, 2)), ("cy", 3, (3, 3)), ("di", None, None)]
    ada = table(course.private / "leaderboard.csv")[1]
    assert (ada["tag"], float(ada["maze"])) == ("submission-best", 7.5)
    assert float(ada["maze_high"]) == pytest.approx(7.5 + 3.1824 * 2.5, abs=1e-3)
    margin = 3.1824 * math.hypot(2.5 / 5, 2.8868 / 6.5) / 2
    assert float(ada["score"]) - float(ada["score_low"]) == pytest.approx(margin, abs=1e-3)
    assert "return 7.50 ± 7.96" in (course.site / "index.html").read_text()

    cli("cancel", course.root, "Bo", "v1")
    assert table(course.private / "leaderboard.csv")[0]["entrant"] == "Ada"
    assert "Did you mean" in cli("cancel", course.root, "Ada", "bets", status=2).stderr
    assert "other rules (steps)" in cli("host", course.root, "--steps", 5, status=2).stderr
    seed = course.settings().level_seed
    cli("host", course.root, "--steps", 5, "--regrade")
    assert [each.entrant for each in course.queue()] == ["ada", "ada", "cy"]
    assert (course.settings().level_seed, course.settings().rules["episodes"]) == (seed, 4)


def test_an_outcome_is_dropped_if_the_host_has_regraded_meanwhile(course):
    course.receive("ada", "submission-v1", "a", time.time())
    course.start(running := course.queue()[0], time.time())
    course.regrade(running)
    course.start(course.queue()[0], time.time())
    course.update(running, Status.failed, "from the earlier attempt")
    assert course.queue()[0].status == "running"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Name,Repository\r\nZoë Ng,git@example.org:z.git\r\n,\r\nBo,\r\n", "utf-8-sig"),
        ("sep=;\nFull name ; E-mail;Git URL\nZoë\u00a0Ng;z@x;git@example.org:z.git\nBo", "cp1252"),
        ("\nLast name\tFirst name\trepo\nNg\tZoë\tgit@example.org:z.git\n\tBo\t\n", "utf-16"),
        ('name,url\r"Zoë Ng", git@example.org:z.git \rBo,,', "utf-8"),
    ],
)
def test_a_roster_is_read_as_a_spreadsheet_saves_it(tmp_path, text, encoding):
    (file := tmp_path / "roster.csv").write_bytes(text.encode(encoding))
    zoe = Entrant("zoë-ng", "Zoë Ng", "git@example.org:z.git")
    assert read_roster(file) == ([zoe, Entrant("bo", "Bo")], ["E-mail"] * ("E-mail" in text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "should name the columns"),
        ("Ada\nBo", "should name the columns"),
        ("name", "lists no entrant"),
        ("PK\x03\x04", "Save it as CSV"),
        ("name\nAda L\nada  l.", "line 3: has the same name as line 2"),
        ("name,repo\nAda,a:b\nBo,a:b.git", "same repository"),
        (f"name,key\nAda,{KEY} a\nBo,{KEY} b", "same SSH key"),
        ("name\n../..", "needs a name"),
        ("name\nNg, Zoë", "Quote a name"),
        ("name,repo\nAda,--upload-pack=x", "not a git URL"),
        (f"name,key\nAda,command=x {KEY}", r"line of a \.pub file"),
    ],
)
def test_a_bad_roster_names_its_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_roster(write(tmp_path / "roster.csv", text))


def test_host_writes_into_no_folder_that_holds_other_things(tmp_path, cli):
    roster, kept = write(tmp_path / "a.csv", "name\nAda"), write(tmp_path / "authorized_keys", "a")
    assert "holds other things" in cli("host", tmp_path, "--roster", roster, status=2).stderr
    assert kept.read_text() == "a"


def test_a_competition_of_release_1_still_opens_but_grades_nothing(tmp_path, cli):
    stored = DATA / "hosted_release_1"
    git(tmp_path, "clone", "--bare", stored / "tags.bundle", bare := tmp_path / "course.git")
    shutil.copytree(stored / "competition", bare / "competition")
    board = json.loads((stored / "competition/leaderboard.json").read_text())["submissions"]
    assert release_1.standings(bare) == board
    assert f"{board[0]['score']:.3f}" in cli("leaderboard", bare).stdout
    for command in (["host", bare], ["leaderboard", bare, "--grade"]):  # The old hook runs this.
        assert "--roster roster.csv" in cli(*command, status=2).stderr


def test_a_competition_of_format_1_still_opens(tmp_path):
    competition = Competition(shutil.copytree(DATA / "hosted_1", tmp_path / "course"))
    first, *_ = publish(competition)
    report = StatusReport.model_validate_json((DATA / "hosted_1/status.json").read_bytes())
    assert (first.entrant.name, first.rank) == (report.entrant, report.rank)
    assert first.score == pytest.approx(report.submissions[0].score)
    assert [each.status for each in competition.submissions()] == ["graded", "failed", "failed"]
