# Evaluation is against random play, from which a sound move earns 0.4.
self-play-rock-paper-scissors:
  env: matrix_game
  run: SelfPlay
  stop: {evaluation/episode_reward_mean: 0.3, timesteps_total: 2e4}
  config:
    env_config:
      zero_sum: true
      payoffs:  # With two more moves that always lose, so that the untrained policy is no answer.
        - [0, -1, 1, 1, 1]
        - [1, 0, -1, 1, 1]
        - [-1, 1, 0, 1, 1]
        - [-1, -1, -1, 0, 0]
        - [-1, -1, -1, 0, 0]
    num_envs_per_env_runner: 256
    train_batch_size: 256
    minibatch_size: 256
    num_epochs: 2
    lr: 0.02
    kl_coeff: 0
    entropy_coeff: 0.03
    snapshot_interval: 2000
    max_snapshots: 12
    self_play_share: 0.5
    evaluation_interval: 10
    evaluation_duration: 1000
    model: {fcnet_hiddens: [8]}
