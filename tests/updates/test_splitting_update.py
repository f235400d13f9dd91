"""The guards that keep a minibatch whole where micro-batches would change the update."""

import pytest
import torch
from torch import nn

from procgen_kit.api import LearningConfig, independent_samples
from procgen_kit.learning import independence, peers
from procgen_kit.learning.parts import named_parts
from procgen_kit.learning.planner import Planner


class Model(nn.Module):
    def __init__(self, function=lambda model, outputs: outputs):
        super().__init__()
        self.linear, self.function = nn.Linear(3, 1), function
        self.register_buffer("count", torch.zeros(()))

    def forward(self, inputs):
        return self.function(self, self.linear(inputs))


@independent_samples
def mean_output(model, inputs):
    return model(inputs).mean(), {}


def obstacle_for(model):
    torch.manual_seed(0)
    planner = Planner(model, list(model.parameters()), LearningConfig(micro_batch_size=4))
    planner.begin_step(mean_output, torch.randn(32, 3), torch.arange(32))
    return planner.obstacle


@pytest.mark.parametrize(
    "function",
    [lambda _, x: x + x.std().detach(), lambda _, x: x + 0.1 * (x.std() - x.std().detach())],
    ids=["loss", "gradient"],
)
def test_samples_may_meet_in_the_loss_alone_or_in_the_gradient_alone(function):
    torch.manual_seed(0)
    assert obstacle_for(Model(function)) == "the samples of a minibatch affect each other"


def test_the_probe_undoes_a_buffer_that_was_replaced():
    model = Model(lambda model, x: setattr(model, "count", model.count + 1) or x)
    assert obstacle_for(model) == "the model changes its buffers in a forward pass"
    assert model.count == 0


def test_one_learners_failed_probe_holds_for_all(monkeypatch):
    assert obstacle_for(Model()) is None
    monkeypatch.setattr(peers, "have_peers", lambda: True)
    monkeypatch.setattr(peers, "on_any", lambda *_: True)
    assert obstacle_for(Model()) == "the probe failed on another learner"


def test_an_unmarked_method_is_found_inside_a_nested_function():
    class Learner:
        @independent_samples
        def loss(self, model, parts):
            return sum(self.spread(model(part)) for part in parts), {}

        def spread(self, outputs):
            return outputs.std()

    assert "Learner.spread is not marked" in independence.obstacle(Model(), Learner().loss)


def test_a_long_container_is_searched_only_if_it_begins_with_a_part():
    layer = nn.Identity()
    held = {
        "short": [0, layer],
        "long": dict.fromkeys(range(70), layer),
        "data": [0] * 70 + [layer],
    }
    found = [name for name, _ in named_parts(held, nn.Module)]
    assert found == ["short.1", *(f"long.{at}" for at in range(70))]
