"""A tiny Gymnasium env."""

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    """Pays its action at each step."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, length=4):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps), float(action), self.steps == self.length, False, {}
