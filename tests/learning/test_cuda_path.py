"""What keeps a GPU busy. All that a CPU can show is also tested on one."""

import pickle
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL_PPO, Counting, Loop, make_trial, run
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import cuda_path
from procgen_kit import cpu
from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine, fit
from procgen_kit.learning.devices import Inference, has_bfloat16, send, speed_up
from procgen_kit.learning.gpus import find_gpus
from procgen_kit.loading.trials import load_trials
from procgen_kit.training.preflight import prepare

needs_gpu = pytest.mark.skipif(not find_gpus().names, reason="needs a GPU")
CUDA = torch.device("cuda")
DEVICES = [torch.device("cpu"), pytest.param(CUDA, marks=needs_gpu)]
LSTM = {"fcnet_hiddens": [8], "use_lstm": True, "lstm_cell_size": 4}


def counting(device, **config):
    trial = make_trial(**SMALL_PPO | {"explore": False} | config)
    return Loop(trial, Counting([2, 3, 4, 2, 5, 3, 1]), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keys", [{}, {"cuda_graphs": True}, {"model": LSTM}])
@pytest.mark.parametrize("budget", [np.inf, 45])
def test_overlapping_changes_nothing_in_the_batch(device, keys, budget):
    plain = counting(device, **keys | {"cuda_graphs": False})
    overlapped = counting(device, overlap_inference=True, **keys)
    for steps, limit in ((4, np.inf), (9, budget)):
        expected, found = (loop.sample(steps, limit) for loop in (plain, overlapped))
        torch.testing.assert_close(found.batch._tensors(), expected.batch._tensors())
        assert (found.outcomes, found.game_steps) == (expected.outcomes, expected.game_steps)
        for loop in (plain, overlapped):  # Nothing may be decided with the old weights.
            loop.policy.action_head.bias.data += torch.tensor([1.0, 0], device=device)


def test_one_half_is_thought_about_while_the_other_steps():
    loop = counting(torch.device("cpu"), overlap_inference=True)
    simulate, busy = loop.env.simulate, []

    def watched(actions, rows):
        busy.append([each.is_started for each in loop.sampler.player._inferences.values()])
        return simulate(actions, rows)

    loop.env.simulate = watched
    loop.sample(3)
    assert busy[1:-1] == [[True, False], [False, True]] * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "key", ["mixed_precision", pytest.param("torch_compile", marks=pytest.mark.slow)]
)
def test_a_faster_model_keeps_its_weights_and_nearly_its_outputs(device, key):
    plain, fast = (Loop(make_trial(**SMALL_PPO), device=device) for _ in range(2))
    speed_up([fast.policy], device, key == "mixed_precision", key == "torch_compile")
    kinds, seen = [], torch.randn(8, 4, device=device)
    if key == "mixed_precision":
        fast.policy.encoder.layers.register_forward_hook(lambda *call: kinds.append(call[2].dtype))
    torch.testing.assert_close(fast.policy(seen), plain.policy(seen), atol=0.05, rtol=0)
    assert kinds == [torch.bfloat16] * (key == "mixed_precision")
    torch.testing.assert_close(fast.policy.state_dict(), plain.policy.state_dict())
    assert np.isfinite(fast.train(2)["total_loss"])


def test_a_model_in_mixed_precision_can_be_pickled_and_called_by_keyword():
    model, seen = Loop(make_trial(**SMALL_PPO)).policy.encoder, torch.randn(8, 4)
    speed_up([model], torch.device("cpu"), bfloat16=True, compiled=False)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(observations=seen), model(seen))


def test_compilation_reaches_the_model(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda f: lambda seen: calls.append(len(seen)) or f(seen))
    loop = Loop(make_trial(**SMALL_PPO, torch_compile=True))
    loop.algorithm.device = torch.device("cuda")
    loop.algorithm._speed_up()
    loop.algorithm.device = torch.device("cpu")
    loop.train()
    assert {8, 128} <= set(calls)


@pytest.mark.parametrize("is_native", [False, True])
def test_a_cpu_takes_mixed_precision_only_if_it_has_the_instructions(monkeypatch, is_native):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: is_native)
    trial = make_trial(**SMALL_PPO, mixed_precision=True)
    assert fit(trial, Machine(2, 0, has_bfloat16=is_native)).config.mixed_precision == is_native
    loop, kinds = Loop(trial), set()
    loop.algorithm._speed_up()
    loop.policy.encoder.layers.register_forward_hook(lambda *call: kinds.add(call[2].dtype))
    loop.train()
    assert kinds == {torch.bfloat16 if is_native else torch.float32}


def test_a_thought_from_before_an_update_is_dropped():
    loop = counting(torch.device("cpu"), overlap_inference=True)
    loop.sample(1)
    loop.policy.action_head.bias.data = torch.tensor([9.0, 0])
    loop.sampler.player.think(loop.sampler._parts[0])
    loop.policy.action_head.bias.data = torch.tensor([0, 9.0])
    assert loop.sample(1).batch.actions.all()


class Reads(TorchDispatchMode):
    """Notes each step of Adam, and each call whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        is_masked = name.startswith("index") and isinstance(arguments[1], list | tuple)
        is_masked = is_masked and any(i is not None and i.dtype == torch.bool for i in arguments[1])
        if is_masked or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            self.calls.append("read")
        elif name == "_fused_adamw_":
            self.calls.append("step")
        return function(*arguments, **keywords or {})


def test_the_host_reads_nothing_between_the_steps_of_an_update():
    loop = Loop(make_trial(**SMALL_PPO | {"num_epochs": 2, "grad_clip": 0.5}))
    loop.train()
    batch = loop.sample().batch
    data = loop.algorithm.prepare(batch)
    with Reads() as reads:
        loop.algorithm.improve(batch, data)
    assert reads.calls[:5] == ["step"] * 4 + ["read"]


@needs_gpu
def test_the_gpu_is_not_waited_for_in_an_update():
    loop = Loop(make_trial(**SMALL_PPO | {"num_epochs": 2, "grad_clip": 0.5}), device=CUDA)
    loop.train()
    batch, means = loop.sample().batch, loop.algorithm.optimizer.means
    assert batch.observations.is_pinned()
    data = loop.algorithm.prepare(batch.to(CUDA))
    loop.algorithm.optimizer.means = lambda: torch.cuda.set_sync_debug_mode(0) or means()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert np.isfinite(loop.algorithm.improve(batch, data)["total_loss"])
    finally:
        torch.cuda.set_sync_debug_mode(0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_policy_may_begin_to_record_more(device):
    keys = ["a"]
    inference = Inference(lambda x: dict.fromkeys(keys, x + 1), device, graphed=False)
    for _ in range(2):
        inference.start(np.ones(1))
        assert inference.finish() == dict.fromkeys(keys, 2)
        keys.append("b")


def test_a_staging_buffer_is_not_overwritten_while_its_copy_is_in_flight():
    inference, read = Inference(lambda x: x + 1, torch.device("cpu"), graphed=False), []

    class Event:
        """Lets the copy read its source only when the host waits, as the slowest GPU would."""

        is_pending = False

        def record(self, stream):
            self.is_pending = True

        def synchronize(self):
            if self.is_pending:
                read.append(inference._staged.item())
            self.is_pending = False

    inference._done = Event()
    with mock.patch("torch.cuda.current_stream"):
        for value in (1.0, 2.0):
            inference.start(np.array([value]))
    inference.finish()
    assert read == [1, 2]


@needs_gpu
def test_a_pinned_tensor_may_be_reused_once_it_is_sent():
    source = torch.ones(1 << 20).pin_memory()
    torch.cuda._sleep(10**8)
    sent = send(source, CUDA)
    source.zero_()
    assert sent.all()


@pytest.mark.parametrize(("capability", "is_native"), [((7, 0), False), ((8, 0), True)])
def test_a_gpu_has_bfloat16_from_ampere_on(monkeypatch, capability, is_native):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    assert has_bfloat16(CUDA) == is_native
    assert not has_bfloat16(torch.device("mps"))


@needs_gpu
def test_a_graph_draws_new_random_numbers():
    inference = Inference(lambda x: x + torch.rand_like(x), CUDA, graphed=True)
    draws = [inference.start(np.zeros(4, np.float32)) or inference.finish() for _ in range(2)]
    assert (draws[0] != draws[1]).all()


def test_without_a_gpu_the_keys_are_turned_off_with_a_notice():
    (trial,) = load_trials(ROOT / "experiments/procgen/impala-baseline-gpu.yaml")
    assert fit(trial, Machine(16, 1)).config == trial.config
    fitted = fit(trial, Machine(16, 0))
    assert not any(getattr(fitted.config, key) for key in cuda_path.KEYS)
    assert all(key in fitted.notices[-1] for key in cuda_path.KEYS)


@pytest.mark.parametrize(("name", "keys"), [("DQN", {}), ("PPO", {"model": LSTM})])
def test_a_graph_of_a_policy_that_has_python_state_is_refused(name, keys):
    with pytest.raises(InputError, match="cuda_graphs"):
        prepare([make_trial(run=name, cuda_graphs=True, **keys)], Machine(2, 1))


def test_the_benchmark_needs_only_torch():
    code = """if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys(["ray", "envpool", "gymnasium", "pydantic", "yaml"]))
        runpy.run_module("benchmarks.cuda_path", run_name="__main__")
    """
    sizes = "--device cpu --envs 2 --steps 4 --iterations 1 --keys overlap_inference"
    assert "| overlap_inference |" in run([sys.executable, "-c", code, *sizes.split()]).stdout
