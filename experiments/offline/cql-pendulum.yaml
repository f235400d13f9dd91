# Continuous CQL, on noisy play. The reward threshold is on the mean of 32 episodes.
# `python -m benchmarks.inputs pendulum-mixed` makes the data.

cql-pendulum:
  env: Pendulum-v1
  run: CQL
  stop: {episode_reward_mean: -250, training_iteration: 40}
  config:
    input: data/pendulum-mixed
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 32
    num_envs_per_env_runner: 32
    train_batch_size: 128
    lr: 2e-3
    gamma: 0.98
    tau: 0.02
    min_q_weight: 0.1
    num_actions: 3
    initial_alpha: 0.2
