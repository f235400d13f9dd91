# A small ResNet. Each round plays all 10,000 test images, so the return is top-1 accuracy.
# `python -m benchmarks.inputs fashion-mnist` makes the data.

resnet-fashion-mnist:
  env: image_folder
  run: Classifier
  stop: {episode_reward_mean: 0.88, training_iteration: 12}
  config:
    env_config: {folder: data/fashion-mnist, image_size: 28, grayscale: true}
    model: {custom_model: resnet, channels: [24, 48], blocks: [1, 1], stem_stride: 2}
    num_envs_per_env_runner: 100
    rollout_fragment_length: 100
    train_batch_size: 64
    updates_per_round: 500
    lr: [[0, 3e-3], [10000, 3e-3], [20000, 1e-3], [30000, 2e-4]]
