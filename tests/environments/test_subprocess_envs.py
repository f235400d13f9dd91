import atexit
import os
import signal
import time

import numpy as np
import psutil
import pytest
from helpers import Loop, make_trial, write
from processes import wait_for

from procgen_kit.api import InputError, leaves
from procgen_kit.environments.env_process import EnvProcessError
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.forking import Child

WALK = """
    import os, pathlib, time
    import gymnasium, numpy as np
    from gymnasium import spaces
    from procgen_kit.api import Options, register_env

    class WalkOptions(Options):
        trouble: str = "pass"
        once: str = ""

    @register_env("walk", WalkOptions)
    class Walk(gymnasium.Env):
        observation_space = spaces.Dict(at=spaces.Box(0, 1, (2,)), count=spaces.Discrete(5))
        action_space = spaces.Discrete(2)

        def __init__(self, options):
            self.options = options

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.count = 0
            return self.see(), {}

        def see(self):
            return {"at": self.np_random.random(2, np.float32), "count": self.count}

        def step(self, action):
            self.count += 1
            if not self.options.once:
                exec(self.options.trouble)
            elif self.count == 2 and os.path.exists(self.options.once):
                try:
                    os.remove(self.options.once)
                except FileNotFoundError:
                    pass
                else:
                    exec(self.options.trouble)
            info = {"pid": os.getpid(), "global": np.random.random()}
            return self.see(), 1.0 + action, self.count == 4, False, info

        def render(self):
            return np.full((2, 2, 3), self.count, np.uint8) if self.count else None
"""
ALL, STILL = np.arange(3), np.zeros(3, int)


@pytest.fixture(autouse=True)
def _walk(workspace):
    write(workspace / "envs/walk.py", WALK)
    handler = signal.getsignal(signal.SIGALRM)
    yield
    signal.signal(signal.SIGALRM, handler)


@pytest.fixture
def make():
    made = []

    def make(name="walk", apart=True, guard=None, **options):
        trial = make_trial(name, "RandomPolicy", env_config=options, env_subprocesses=apart)
        made.append(
            trial.make_guarded_env([1, 2, 3], guard) if guard else trial.make_env([1, 2, 3])
        )
        return made[-1]

    yield make
    for env in made:
        env.close()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("name", ["walk", "gymnasium/CartPole-v1"])
def test_subsets_play_as_they_do_in_one_process(make, name):
    def play(env):
        seen = [env.reset(ALL)]
        for rows in map(np.array, [[0, 2], [1], [0, 1, 2], [2]]):
            seen += [env.step(rows % 2, rows)[:4], env.reset(rows[:1])]
        seen += [env._meter.returns, env._meter.lengths]
        return [leaf.tolist() for leaf in leaves(tuple(seen))]

    assert play(make(name)) == play(make(name, apart=False))


def test_envs_work_at_once_in_processes_that_close_ends(make):
    env = make(trouble="time.sleep(0.4)")
    env.reset(ALL)
    start = time.monotonic()
    info = env.step(STILL, ALL).info
    assert time.monotonic() - start < 1.1
    assert len({os.getpid(), *info["pid"]}) == 4
    assert len(set(info["global"])) == 3
    env.close()
    assert not any(map(psutil.pid_exists, info["pid"]))


def test_the_budget_is_exact(make):
    sample = Loop(make_trial(run="RandomPolicy"), make()).sample(100, budget=14)
    assert (sample.game_steps, [outcome.length for outcome in sample.outcomes]) == (14, [4] * 3)


def test_a_failure_to_draw_leaves_the_env_playing(make):
    env = make()
    env.reset(ALL)
    with pytest.raises(EnvProcessError, match="no picture"):
        env.render(1)
    env.step(STILL, ALL)
    assert env.render(1).tolist() == np.ones((2, 2, 3)).tolist()


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("1 / 0", r"ZeroDivisionError.*walk\.py, line"), ("os._exit(7)", "exit status 7")],
)
def test_an_error_reaches_the_runner(make, trouble, message):
    env = make(trouble=trouble)
    env.reset(ALL)
    with pytest.raises(EnvProcessError, match=message):
        env.step(STILL, ALL)


@pytest.mark.parametrize("trouble", ["1 / 0", "os.kill(os.getpid(), 9)", "time.sleep(600)"])
def test_a_guard_replaces_only_the_env_that_failed(make, trouble, tmp_path):
    guard, before = FaultGuard(1), set(psutil.Process().children())
    env = make(guard=guard, trouble=trouble, once=str(write(tmp_path / "once", "")))
    sample = Loop(make_trial(run="RandomPolicy"), env).sample(6)
    assert (guard.faults, [outcome.length for outcome in sample.outcomes]) == (1, [4] * 3)
    assert len(set(psutil.Process().children()) - before) == 3


def test_no_process_outlives_a_killed_runner(make):
    def runner(pipe):
        env = make(trouble="self.count == 2 and time.sleep(600)")
        env.reset(ALL)
        pids = env.step(STILL, ALL).info["pid"]
        for each in env._envs:
            each.start_step(0)
        pipe.send(pids)
        time.sleep(600)

    child = Child(runner)
    try:
        pids = child.pipe.recv()
        assert all(map(is_running, pids))
    finally:
        child.end(patiently=False)
    wait_for(lambda: not any(map(is_running, pids)), 10)


def test_a_fork_finalises_nothing_that_belongs_to_its_parent(make):
    parent = os.getpid()

    class OwnsThreads:
        def __call__(self):
            pass

        def __del__(self):
            if os.getpid() != parent:
                os.abort()

    atexit.register(OwnsThreads())
    assert make().reset(ALL)["count"].tolist() == [0, 0, 0]


def test_a_forked_env_may_start_processes_of_its_own(make):
    start = "import multiprocessing as m; p = m.get_context('fork').Process(); p.start(); p.join()"
    env = make(trouble=start)
    env.reset(ALL)
    assert env.step(STILL, ALL).rewards.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("ending", "how"),
    [("pass", "status 0"), ("raise SystemExit(3)", "status 3"), ("1 / 0", "status 1")],
)
def test_a_fork_ends_with_the_status_that_python_would(ending, how):
    assert Child(lambda pipe: exec(ending)).end(patiently=True) == f"exit {how}"


def test_an_old_gym_plug_in_plays_unless_it_wraps_procgen(make, workspace):
    write(
        workspace / "envs/old.py",
        """
        import gym
        from ray.tune import registry
        from envs.procgen_env_wrapper import ProcgenEnvWrapper

        class Old(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(3)
            def __init__(self, config): self.row = config.vector_index
            def reset(self): return self.row
            def step(self, action): return action, 1.0, True, {}

        registry.register_env("old", Old)
        registry.register_env("old_procgen", ProcgenEnvWrapper)
        """,
    )
    env = make("old")
    assert env.reset(ALL).tolist() == [0, 1, 2]
    assert env.step(STILL, ALL).terminated.all()
    with pytest.raises(InputError, match="cannot be used with ProcgenEnvWrapper"):
        make("old_procgen")


@pytest.mark.parametrize("name", ["CartPole-v1", "procgen_env_wrapper"])
def test_a_vector_env_refuses_the_key(make, name):
    with pytest.raises(InputError, match="env_subprocesses is for Python envs"):
        make(name)
