# Behaviour cloning of a PPO agent.
# `python -m benchmarks.inputs cartpole` makes the data.

bc-cartpole:
  env: CartPole-v1
  run: BC
  stop: {episode_reward_mean: 195, training_iteration: 30}
  config:
    input: data/cartpole
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    num_envs_per_env_runner: 64
    rollout_fragment_length: 500
    updates_per_round: 200
