# dqn-cartpole, with 20 demonstrations.
# `python -m benchmarks.inputs cartpole` makes the data.

dqfd-cartpole:
  env: CartPole-v1
  run: DQfD
  stop: {episode_reward_mean: 195, timesteps_total: 1000000}
  config:
    input: data/cartpole
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
    hiddens: [64]
    num_envs_per_env_runner: 32
    rollout_fragment_length: 1
    train_batch_size: 128
    lr: 2e-3
    target_network_update_freq: 1000
    n_step: 5
