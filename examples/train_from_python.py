"""Train, save, load and evaluate an agent, in one process and without Ray."""

import procgen_kit as pk

experiment = {
    "env": "CartPole-v1",
    "run": "PPO",
    "stop": {"timesteps_total": 2048},
    "config": {"train_batch_size": 512, "num_epochs": 4, "lr": 1e-3},
}

with pk.Trainer(experiment, seed=0) as trainer:
    while not trainer.done:
        result = trainer.step()
        print(result["timesteps_total"], "steps, mean return", result["episode_reward_mean"])
    path = trainer.save("saved")

print(pk.evaluate(pk.load_agent(path), episodes=10, seed=1))
