# Discrete CQL, on play of which much is random.
# `python -m benchmarks.inputs cartpole-mixed` makes the data.

cql-cartpole:
  env: CartPole-v1
  run: CQL
  stop: {episode_reward_mean: 300, training_iteration: 50}
  config:
    input: data/cartpole-mixed
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    num_envs_per_env_runner: 64
    rollout_fragment_length: 500
    train_batch_size: 128
    lr: 1e-3
    tau: 0.02
    min_q_weight: 0.5
    initial_alpha: 0.1
    alpha_lr: 0
