# Two ways to truncate the training episodes in which the agent is stuck.

revisit-limit-50: &base
  env: search_env
  run: PPO
  stop: {timesteps_total: 1000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config: &env
      env_name: {grid_search: [miner, heist]}
      distribution_mode: easy
      reduced_actions: true
    revisit_limit: 50
    model: &model {custom_model: search_cnn, feature_rms: 0.25}
    num_envs_per_env_runner: 64
    train_batch_size: 2048
    minibatch_size: 256
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.996
    lambda: 0.9
    normalize_rewards: true
    clip_param: 0.2
    hl_gauss: {}
    vf_clip_param: null
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0.0

reward-timeout-100:
  <<: *base
  config:
    <<: *config
    revisit_limit: null
    env_config: {<<: *env, env_name: miner, reward_timeout: 100}
    evaluation_config: {env_config: {reward_timeout: null}}

neither:
  <<: *base
  config:
    <<: *config
    revisit_limit: null
    env_config: {<<: *env, env_name: miner}
