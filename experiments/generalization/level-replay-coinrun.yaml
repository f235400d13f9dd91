# Level replay over eight levels. Training favours the hard ones, so the reward threshold is on all eight.
level-replay-coinrun:
  env: procgen_env_wrapper
  run: PPO
  stop: {evaluation/episode_reward_mean: 5.5, timesteps_total: 4e5}
  config:
    env_config: {env_name: coinrun, num_levels: 8, reduced_actions: true}
    model: {conv_filters: [[16, 8, 4], [16, 4, 2]], head_fcnet_hiddens: [64]}
    num_envs_per_env_runner: 32
    train_batch_size: 1024
    minibatch_size: 256
    num_epochs: 2
    lr: 1e-3
    grad_clip: 0.5
    gamma: 0.97
    lambda: 0.9
    normalize_rewards: true
    clip_param: 0.2
    vf_loss_coeff: 0.25
    entropy_coeff: 0.01
    kl_coeff: 0
    level_replay: {}
    evaluation_interval: 20
    evaluation_duration: 48
    evaluation_config: {env_config: {num_levels: 8}}
