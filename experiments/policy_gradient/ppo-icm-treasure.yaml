# PPO with ICM's bonus. The apple pays 1 and the treasure 10.

ppo-icm-treasure:
  env: apple_key_door_treasure
  run: PPO
  stop: {episode_reward_mean: 8, timesteps_total: 2000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 32
    train_batch_size: 2048
    minibatch_size: 256
    lr: 1e-3
    lambda: 0.95
    clip_param: 0.2
    kl_coeff: 0
    grad_clip: 0.5
    normalize_rewards: true
    num_epochs: 4
    gamma: 0.95
    entropy_coeff: 0.01
    curiosity: {type: icm, coeff: 0.2}
