# PPO with `use_lstm`. Without memory, 0.25 is the most.

ppo-lstm-recall:
  env: recall
  run: PPO
  stop: {episode_reward_mean: 0.9, timesteps_total: 600000}
  config:
    model: {fcnet_hiddens: [32], use_lstm: true, lstm_cell_size: 32, max_seq_len: 32, vf_share_layers: true}
    num_envs_per_env_runner: 16
    train_batch_size: 1024
    minibatch_size: 256
    lr: 5e-3
    lambda: 0.95
    clip_param: 0.2
    kl_coeff: 0
    grad_clip: 0.5
    normalize_rewards: true
    num_epochs: 4
    entropy_coeff: 0.01
