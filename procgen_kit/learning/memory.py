"""Layers that carry a state from step to step."""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from procgen_kit.trees import Tree


class Memory(nn.Module, ABC):
    """A recurrent layer. One call on a sequence equals a call on each of its steps in turn."""

    width: int

    @abstractmethod
    def initial_state(self, count: int) -> Tree:
        """Return the state with which an episode starts, `[count, ...]`."""

    @abstractmethod
    def forward(self, features: Tensor, state: Tree, starts: Tensor | None) -> tuple[Tensor, Tree]:
        """Outputs `[batch, time, width]` and the state after the last step.

        `starts` is `[batch, time]`. Where it is true, all that came before is forgotten.
        """


class LstmMemory(Memory):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.lstm = nn.LSTM(inputs, width, batch_first=True)

    def initial_state(self, count: int) -> Tensor:
        return next(self.parameters()).new_zeros(count, 2, self.width)

    def forward(self, features: Tensor, state: Tree, starts: Tensor | None) -> tuple[Tensor, Tree]:
        cuts = [] if starts is None else starts.any(0).nonzero().flatten().tolist()
        both, outputs = state.transpose(0, 1)[:, None], []
        for begin, end in itertools.pairwise(sorted({0, *cuts, features.shape[1]})):
            if starts is not None:
                both = both * ~starts[:, begin, None]
            output, after = self.lstm(features[:, begin:end], both.contiguous().unbind())
            both = torch.stack(after)
            outputs.append(output)
        return torch.cat(outputs, 1), both[:, 0].transpose(0, 1)
