import sys
import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL_PPO, Loop, make_trial, run
from torch import distributions, nn

from procgen_kit import cpu, interruption
from procgen_kit.learning import gradients
from procgen_kit.learning.devices import IS_MODEL, speed_up
from procgen_kit.learning.distributions import distribution_for
from procgen_kit.learning.normalizers import RewardScaler, RunningMoments, ValueHead
from procgen_kit.trees import take


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def impala_problem():
    model = {"custom_model": "impala_cnn_torch"}
    loop = Loop(make_trial("procgen_env_wrapper", num_envs_per_env_runner=5, model=model))
    data = loop.algorithm.prepare(loop.sample(10).batch)
    return loop.policy, loop.algorithm.loss, data, torch.randperm(50)


def test_micro_batches_and_threads_leave_the_gradient_as_it_is():
    policy, loss, data, rows = impala_problem()
    parameters = list(policy.parameters())
    whole, report = loss(policy, data)
    expected = torch.autograd.grad(whole, parameters)
    for plan in (gradients.Plan(7, 1), gradients.Plan(8, 3), gradients.Plan(1000, 2)):
        found, means = gradients.compute(policy, parameters, loss, data, rows, plan)
        torch.testing.assert_close(found, list(expected), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(means["vf_loss"], report["vf_loss"])


def test_an_interruption_ends_an_update_before_its_next_step():
    loop = Loop(make_trial(**SMALL_PPO))
    batch, before = loop.sample().batch, loop.policy.action_head.weight.clone()
    interruption.request()
    with pytest.raises(interruption.Interrupted):
        loop.algorithm._update(batch, 0)
    assert torch.equal(before, loop.policy.action_head.weight)


def test_gradient_clip_bounds_the_norm():
    loop = Loop(make_trial(**SMALL_PPO, grad_clip=0.01))
    assert loop.train()["grad_norm"] > 1
    norm = nn.utils.get_total_norm([parameter.grad for parameter in loop.policy.parameters()])
    assert norm == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("space", "reference"),
    [
        (spaces.Discrete(4), lambda p: [distributions.Categorical(logits=p)]),
        (
            spaces.MultiDiscrete([2, 3]),
            lambda p: [distributions.Categorical(logits=part) for part in p.split([2, 3], -1)],
        ),
        (
            spaces.Box(-1, 1, (2,)),
            lambda p: [distributions.Normal(p[:, i], p[:, 2 + i].exp()) for i in range(2)],
        ),
    ],
)
def test_distributions_agree_with_torchs(space, reference):
    ours = distribution_for(space)
    old, new = torch.randn(2, 6, ours.width)
    actions = ours.sample(old)
    parts = zip(reference(old), actions.view(6, -1).T, strict=True)
    close = torch.testing.assert_close
    close(ours.log_prob(old, actions), sum(part.log_prob(action) for part, action in parts))
    close(ours.entropy(old), sum(part.entropy() for part in reference(old)))
    close(ours.kl(old, new), sum(map(distributions.kl_divergence, reference(old), reference(new))))
    many = old[:1].expand(20_000, -1)
    close(-ours.log_prob(many, ours.sample(many)).mean(), ours.entropy(old)[0], atol=0.03, rtol=0)
    assert (ours.log_prob(old, ours.mode(old)) >= ours.log_prob(old, actions)).all()


def test_running_moments_equal_those_of_all_samples():
    samples, moments = torch.randn(100, 3) * 5 + 2, RunningMoments((3,))
    for part in samples.split([1, 60, 39]):
        moments.update(part)
    torch.testing.assert_close(moments.mean.float(), samples.mean(0))
    torch.testing.assert_close(moments.variance.float(), samples.var(0, correction=0))


def test_reward_scale_is_the_deviation_of_the_running_return():
    scaler, rewards = RewardScaler(0.5), torch.tensor([[4.0], [4.0]])
    scaler(rewards, torch.tensor([[False], [False]]))
    scaled = scaler(rewards, torch.tensor([[True], [False]]))
    assert scaled.flatten().tolist() == pytest.approx([4 / np.std([4, 6, 7, 4])] * 2)


def test_rescaling_the_value_head_keeps_its_predictions():
    head, features = ValueHead(4), torch.randn(5, 4)
    before = head(features)
    head.rescale(torch.randn(100) * 30 + 100)
    torch.testing.assert_close(head(features), before, atol=1e-4, rtol=0)
    assert head.scale > 20


def test_observation_filter_standardises_and_is_in_the_weights():
    loop = Loop(make_trial(**SMALL_PPO, observation_filter="MeanStdFilter"))
    batch = loop.sample().batch
    loop.algorithm._update(batch, 0)
    seen = loop.policy.encoder[0](batch.observations[:-1].flatten(0, 1))
    torch.testing.assert_close(seen.std(0, correction=0), torch.ones(4), atol=1e-3, rtol=0)
    assert "encoder.0.moments.0.mean" in loop.policy.state_dict()


def test_training_procgen_imports_neither_ray_nor_other_families():
    code = """if True:
        import sys, helpers
        from procgen_kit.plugins.registry import use_workspace
        use_workspace(helpers.ROOT)
        trial = helpers.make_trial("procgen_env_wrapper", train_batch_size=128, num_epochs=1)
        helpers.Loop(trial).train()
        print(sorted({"ray", "keras", "tensorflow", "gym"} & set(sys.modules)))
    """
    assert run([sys.executable, "-c", code], env={"PYTHONPATH": "tests"}).stdout == "[]\n"


def test_a_lane_keeps_what_its_forward_pass_sets_to_itself():
    class Noting(nn.Linear):
        def forward(self, inputs):
            self.noted = super().forward(inputs)
            both_have_noted.wait(30)
            return self.noted

    model, inputs, both_have_noted = Noting(3, 2), torch.randn(4, 3), threading.Barrier(2)
    vars(model)[IS_MODEL] = True
    speed_up([model], torch.device("cpu"), bfloat16=True, compiled=False)

    def loss(module, samples):
        return (module(samples) * samples[:, :2]).mean(), {}

    plan = gradients.Plan(2, 2)
    found, _ = gradients.compute(model, [model.bias], loss, inputs, torch.arange(4), plan)
    torch.testing.assert_close(found, [inputs[:, :2].mean(0) / 2], atol=0.02, rtol=0)
    assert not hasattr(model, "noted")


@pytest.mark.parametrize(
    ("env", "model", "expected"),
    [
        ("CartPole-v1", {"fcnet_hiddens": [64, 64]}, [1]),
        ("CartPole-v1", {"fcnet_hiddens": [256, 256]}, []),
        ("procgen_env_wrapper", {"conv_filters": [[4, 8, 8], [4, 8, 1]]}, []),
    ],
)
def test_only_a_small_dense_network_computes_on_one_thread(monkeypatch, env, model, expected):
    loop, counts = Loop(make_trial(env, model=model)), []
    monkeypatch.setattr(cpu, "_threads", 2)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    loop.algorithm._speed_up()
    assert counts == expected
    assert cpu.threads() == 2


@pytest.mark.parametrize("rows", [[3, 0, 3], [3, -1], [True, False, True, False, False], [[1, 2]]])
def test_rows_are_taken_as_indexing_takes_them(rows):
    data = {"frames": torch.randn(5, 2, 3), "flat": torch.arange(5), "array": np.eye(5)}
    index = torch.tensor(rows)
    torch.testing.assert_close(take(data, index), {k: v[index] for k, v in data.items()})
