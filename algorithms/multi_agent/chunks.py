"""Chunks of agents' steps, for truncated backpropagation through time without padding.

Agents come and go, so their runs of steps have any length. The runs of one network are laid end to
end and cut into chunks. Where a run begins, the LSTM is given the state that was recorded there.
"""

import itertools

import torch
from torch import Tensor

from procgen_kit.api import LstmMemory


def cut_into_chunks(
    is_used: Tensor, members: Tensor, ended: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """Return flat indices of the used steps, `[chunk, length]`, and where a run begins in them.

    The arguments are `[time, env, agent]`. A chunk holds the steps of one of `members` only, whose
    last chunk is filled up with its first steps.
    """
    steps = torch.arange(is_used.numel(), device=is_used.device).view(is_used.shape)
    in_order = steps.permute(1, 2, 0)[is_used.permute(1, 2, 0)]
    owners = members.flatten()[in_order]
    streams = [in_order[owners == network] for network in owners.unique()]
    length = min(length, max(map(len, streams)))
    filled = [
        stream[torch.arange(len(stream) + -len(stream) % length, device=steps.device) % len(stream)]
        for stream in streams
    ]
    chunks = torch.cat(filled).view(-1, length)
    begins = torch.ones_like(chunks, dtype=torch.bool)
    begins[:, 1:] = (chunks.diff() != steps[0].numel()) | ended.flatten()[chunks[:, :-1]]
    return chunks, begins


def unroll(
    memory: LstmMemory, features: Tensor, recorded: Tensor, begins: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `memory` over `[chunk, time, ...]`, from the `recorded` state wherever a run `begins`.

    Returns the outputs and the last state.
    """
    cuts = begins.any(0).nonzero().flatten().tolist()
    state, outputs = recorded[:, 0], []
    for first, end in itertools.pairwise([*cuts, features.shape[1]]):
        state = torch.where(begins[:, first, None, None], recorded[:, first], state)
        output, state = memory(features[:, first:end], state, None)
        outputs.append(output)
    return torch.cat(outputs, 1), state
