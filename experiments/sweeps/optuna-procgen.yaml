# Optuna chooses 20 settings of PPO, and scores each by its mean normalised return on two games.
# ASHA stops those that lag behind. It needs the optuna extra.

optuna-procgen:
  env: procgen_env_wrapper
  run: PPO
  stop: {timesteps_total: 262144}
  num_samples: 20
  search: {type: optuna, n_startup_trials: 6}
  scheduler: {type: asha, grace_period: 65536, reduction_factor: 2}
  config:
    env_config:
      env_name: {grid_search: [bigfish, starpilot]}
      distribution_mode: easy
    model: {custom_model: impala_cnn_compact}
    num_envs_per_env_runner: 64
    train_batch_size: 4096
    minibatch_size: 512
    normalize_rewards: true
    kl_coeff: 0
    lr: {loguniform: [1e-4, 3e-3]}
    entropy_coeff: {uniform: [0, 0.02]}
    num_epochs: {choice: [1, 2, 3]}
