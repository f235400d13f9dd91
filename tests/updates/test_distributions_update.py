"""Action distributions and action masks, against torch.distributions and by hand."""

import math

import pytest
import torch
from gymnasium import spaces
from on_policy import (
    CHOICES,
    ENTROPY_COEFF,
    MODEL,
    VECTORS,
    VF_COEFF,
    Adam,
    assert_metrics,
    assert_same_weights,
    build,
    make_batch,
    samples,
    update,
    value_error,
)
from torch.distributions import Categorical, Normal, kl_divergence
from torch.testing import assert_close

from procgen_kit.environments.masks import MaskedSpace
from procgen_kit.learning.distributions import distribution_for
from procgen_kit.learning.masking import Masking

SPACES = [
    (spaces.Discrete(4), [4]),
    (spaces.MultiDiscrete([2, 4, 3]), [2, 4, 3]),
    (spaces.MultiBinary((1, 3)), [2, 2, 2]),
    (spaces.Box(-1, 1, (1, 3)), None),
]


def components(parameters, sizes):
    if sizes:
        return [Categorical(logits=part) for part in parameters.split(sizes, -1)]
    return [Normal(parameters[..., i], parameters[..., 3 + i].exp()) for i in range(3)]


@pytest.mark.parametrize(("space", "sizes"), SPACES)
def test_each_quantity_is_the_sum_over_independent_components(space, sizes):
    torch.manual_seed(0)
    ours = distribution_for(space)
    assert (ours.width, ours.deviations) == ((sum(sizes), 0) if sizes else (6, 3))
    old, new = torch.randn(2, 5, 7, ours.width)
    before, after, actions = components(old, sizes), components(new, sizes), ours.sample(old)
    assert_close(ours.entropy(old[0]), ours.entropy(old)[0])
    taken = zip(before, actions.view(5, 7, -1).unbind(-1), strict=True)
    assert_close(ours.log_prob(old, actions), sum(part.log_prob(each) for part, each in taken))
    assert_close(ours.entropy(old), sum(part.entropy() for part in before))
    assert_close(ours.kl(old, new), sum(map(kl_divergence, before, after)))
    assert_close(ours.mode(old).view(5, 7, -1), torch.stack([part.mode for part in before], -1))


@pytest.mark.parametrize(("space", "sizes"), SPACES)
def test_samples_follow_the_density_to_the_power_of_one_over_the_temperature(space, sizes):
    torch.manual_seed(0)
    ours = distribution_for(space)
    parameters = torch.linspace(-1, 0.5, ours.width)
    drawn = ours.sample(ours.tempered(parameters.expand(2, 5000, -1), 0.5)).view(10_000, -1)
    for part, values in zip(components(parameters, sizes), drawn.T, strict=True):
        if sizes:
            found, expected = values.bincount() / len(values), part.probs**2 / (part.probs**2).sum()
        else:
            found, expected = torch.std_mean(values), (part.scale * math.sqrt(0.5), part.loc)
        assert_close(found, expected, atol=0.03, rtol=0)


def test_a2c_takes_the_gradient_of_the_distribution_over_legal_actions():
    weights = {"vf_loss_coeff": VF_COEFF, "entropy_coeff": ENTROPY_COEFF, "lambda": 0.7}
    algorithm, net = build("A2C", MaskedSpace(VECTORS, CHOICES), **weights)
    unmasked, plain = build("A2C", **weights)
    plain.load_state_dict(net.state_dict())
    batch = make_batch(unmasked)
    data, masks = samples(batch, plain), torch.ones(7, 3, 3, dtype=torch.int8)
    masks[:-1].scatter_(-1, (batch.actions[..., None] + 1) % 3, 0)
    vars(batch)["observations"] = {"observations": batch.observations, "action_mask": masks}
    last = {"observations": batch.timeout_observations, "action_mask": masks[0, :1]}
    vars(batch)["timeout_observations"] = last
    found = update(algorithm, batch)

    (logits, values), legal = plain(data["observations"]), masks[:-1].flatten(0, 1).bool()
    now = Categorical(logits=logits[legal].view(-1, 2))
    taken = (legal.cumsum(1) - 1).gather(1, data["actions"][:, None])[:, 0]
    policy_loss, entropy = -(now.log_prob(taken) * data["advantages"]).mean(), now.entropy().mean()
    adam, vf_loss = Adam(plain), value_error(values, data) / 2
    adam.step(policy_loss + VF_COEFF * vf_loss - ENTROPY_COEFF * entropy, entropy=entropy)
    assert_metrics(found, adam.metrics())
    assert_same_weights(algorithm.policy, plain)


def test_a_recurrent_policy_masks_each_step():
    model = MODEL | {"use_lstm": True, "lstm_cell_size": 3}
    _, net = build("PPO", MaskedSpace(VECTORS, CHOICES), model=model)
    seen = {"observations": torch.randn(3, 2), "action_mask": torch.eye(3, dtype=torch.int8)}
    actions, extras, _ = net.act_with_state(seen, net.initial_state(torch.arange(3)), True)
    assert actions.tolist() == [0, 1, 2]
    assert torch.equal(extras["action_parameters"].softmax(-1), torch.eye(3))


def test_illegal_q_values_are_minus_infinity_unless_a_branch_has_no_other():
    masking = Masking(MaskedSpace(VECTORS, spaces.MultiDiscrete([2, 3])))
    masks = torch.tensor([[1, 0, 0, 1, 1], [0, 0, 1, 1, 0], [1, 1, 0, 0, 0]]).expand(2, -1, -1)
    barred = -math.inf
    q = torch.tensor([[1, 2, barred], [3, 4, 5]]).repeat(2, 3, 1, 1)
    q[:, 2, 0, 2] = 6  # A mask leaves the padding as it is.
    expected = [
        [[1, barred, barred], [barred, 4, 5]],
        [[1, 2, barred], [3, 4, barred]],
        [[1, 2, 6], [3, 4, 5]],
    ]
    assert masking.q_values(q, {"action_mask": masks}).tolist() == [expected] * 2
    assert masking.q_values(q[0], {"action_mask": masks[0]}).tolist() == expected
    assert Masking(VECTORS).q_values(q, None) is q


def test_a_mask_may_have_a_row_for_each_component():
    observed = spaces.Dict(action_mask=spaces.MultiBinary((2, 2)))
    masking = Masking(MaskedSpace(observed, spaces.MultiDiscrete([2, 2])))
    logits = masking.logits(torch.zeros(1, 4), {"action_mask": torch.eye(2)[None]})
    assert logits.softmax(-1).tolist() == [[0.5, 0, 0, 0.5]]
