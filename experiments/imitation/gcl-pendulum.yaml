# Guided cost learning. The reward threshold is on the mean of the last 32 episodes.
# `python -m benchmarks.inputs pendulum` makes the data.

gcl-pendulum:
  env: Pendulum-v1
  run: GCL
  stop: {episode_reward_mean: -250, timesteps_total: 1500000}
  config:
    input: data/pendulum
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 32
    num_envs_per_env_runner: 32
    train_batch_size: 2048
    minibatch_size: 256
    num_epochs: 6
    lr: 1e-3
    gamma: 0.95
    lambda: 0.9
    clip_param: 0.2
    kl_coeff: 0
    grad_clip: 0.5
    normalize_rewards: true
    observation_filter: MeanStdFilter
