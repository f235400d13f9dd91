"""Perturbation saliency (Greydanus et al., 2018): how far blurring a spot moves an agent's output.

It needs no gradient, so it works with any model, and frames stay `uint8`.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from procgen_kit.evaluation.agent import Agent, Inspection

_BLUR = 3
"""The deviation of the blur, in pixels."""
_BATCH = 32


def outputs(seen: Inspection) -> dict[str, NDArray[np.float32]]:
    """Return the outputs `[batch, width]` of which a map can be made, as `policy` and `value`."""
    policy = seen.action_values if seen.action_parameters is None else seen.action_parameters
    found = {"policy": policy, "value": seen.values}
    return {kind: each.reshape(len(each), -1) for kind, each in found.items() if each is not None}


def saliency(agent: Agent, image: NDArray[np.uint8], kind: str, cells: int) -> NDArray[np.float32]:
    """Return half the squared change in the output when each spot is blurred, `[cells, cells]`.

    Args:
        agent: With the memory that it had before it saw `image`.
        image: One observation, `[height, width, channel]`.
        kind: A key of `outputs`.
        cells: The number of spots along each side.
    """
    sharp = image.astype(np.float32)
    change = gaussian_filter(sharp, (_BLUR, _BLUR, 0)) - sharp
    rows, columns = (_bumps(size, cells) for size in image.shape[:2])
    masks = np.einsum("ay,bx->abyx", rows, columns).reshape(-1, *image.shape[:2], 1)

    def output(images: NDArray[np.uint8]) -> NDArray[np.float32]:
        return outputs(agent.fork(len(images)).inspect(images))[kind]

    perturbed = [
        output((sharp + masks[at : at + _BATCH] * change + 0.5).astype(np.uint8))
        for at in range(0, len(masks), _BATCH)
    ]
    scores: NDArray[np.float32] = np.square(np.concatenate(perturbed) - output(image[None])).sum(1)
    return scores.reshape(cells, cells) / np.float32(2)


def _bumps(size: int, cells: int) -> NDArray[np.float32]:
    """Return a Gaussian with a peak of 1 at the middle of each cell, `[cells, size]`."""
    stride = size / cells
    distances = np.arange(size) + 0.5 - stride * (np.arange(cells)[:, None] + 0.5)
    return np.asarray(np.exp(-0.5 * (distances / (0.7 * stride)) ** 2), np.float32)
