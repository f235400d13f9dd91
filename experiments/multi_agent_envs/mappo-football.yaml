# Only smoke-tested: a few updates have been run, never the whole experiment.
# Three attackers against a defender and a keeper. With the checkpoints a goal pays 2.

mappo-football:
  env: football
  run: MAPPO
  stop: {timesteps_total: 5e6}
  config:
    env_config: {scenario: academy_3_vs_1_with_keeper, checkpoint_rewards: true}
    num_envs_per_env_runner: 4
    train_batch_size: 2048
    minibatch_size: 512
    num_epochs: 8
    lr: 5e-4
    gamma: 0.99
    lambda: 0.95
    clip_param: 0.2
    vf_clip_param: null
    kl_coeff: 0
    entropy_coeff: 0.01
    grad_clip: 0.5
    normalize_rewards: true
    model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}
