# Only smoke-tested: one small update has been run, never the whole experiment.
# Box2D's lander, with a long discount and a small network. 200 counts as solved.

ppo-lunar-lander:
  env: LunarLander-v3
  run: PPO
  stop:
    timesteps_total: 1000000
  config:
    model: {fcnet_hiddens: [64, 64]}
    num_envs_per_env_runner: 16
    train_batch_size: 16384
    minibatch_size: 64
    num_epochs: 4
    lr: 3e-4
    gamma: 0.999
    lambda: 0.98
    clip_param: 0.2
    vf_clip_param: null
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0
    grad_clip: 0.5
