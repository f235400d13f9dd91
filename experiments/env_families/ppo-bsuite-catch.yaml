# bsuite's catch: +1 for catching the ball and -1 for missing it. It needs the bsuite extra.

ppo-bsuite-catch:
  env: bsuite
  run: PPO
  stop:
    timesteps_total: 200000
    episode_reward_mean: 0.9
  config:
    env_config: {task: catch/0}
    model: {fcnet_hiddens: [64, 64]}
    num_envs_per_env_runner: 16
    train_batch_size: 1024
    minibatch_size: 256
    num_epochs: 4
    lr: 2e-3
    lambda: 0.95
    clip_param: 0.2
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0
    grad_clip: 0.5
