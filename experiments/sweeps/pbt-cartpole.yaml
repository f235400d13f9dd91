# A population of four. The worst goes on from the best, with its values nudged.

pbt-cartpole:
  env: CartPole-v1
  run: PPO
  stop: {timesteps_total: 49152}
  num_samples: 4
  scheduler:
    type: pbt
    perturbation_interval: 16384
    hyperparam_mutations:     # The first values are drawn from these too, unless config gives them.
      lr: {loguniform: [1e-5, 1e-2]}
      clip_param: [0.1, 0.2, 0.3]
  config:
    model: {fcnet_hiddens: [64, 64]}
    num_envs_per_env_runner: 8
    train_batch_size: 1024
    num_epochs: 4
