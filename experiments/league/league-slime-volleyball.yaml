# Needs slimevolleygym. Evaluation is against random play, in games of five lives.
league-slime-volleyball:
  env: slime_volleyball
  run: League
  stop: {evaluation/episode_reward_mean: 2, timesteps_total: 2e6}
  checkpoint_freq: 10
  config:
    env_config: {action_repeat: 4, serve_delay: 0}
    num_envs_per_env_runner: 32
    train_batch_size: 4096
    minibatch_size: 1024
    num_epochs: 4
    lr: 2e-3
    gamma: 0.96
    lambda: 0.9
    clip_param: 0.2
    kl_coeff: 0
    entropy_coeff: 0.003
    grad_clip: 0.5
    self_play_share: 0.7
    snapshot_interval: 50000
    max_snapshots: 12
    league_exploiters: 0
    exploiter_share: 0.15
    rating_share: 0.05
    evaluation_interval: 10
    evaluation_duration: 64
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
