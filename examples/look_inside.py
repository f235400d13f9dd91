"""Print what an agent computes at each step: python look_inside.py CHECKPOINT."""

import sys

import procgen_kit as pk

agent = pk.load_agent(sys.argv[1])
env = agent.make_env(num_envs=1, seed=0)
observations, _ = env.reset()
for step in range(20):
    seen = agent.inspect(observations)
    print(step, "value", seen.values[0], "probabilities", seen.probabilities[0].round(2))
    observations, _, terminated, truncated, _ = env.step(agent.act(observations))
    if terminated[0] or truncated[0]:
        break
env.close()
