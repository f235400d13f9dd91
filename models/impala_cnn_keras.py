"""The example to copy for a Keras 3 model. It needs the `tensorflow` extra."""

from typing import Any

from gymnasium.spaces import Box

from procgen_kit.api import ImpalaWidths, image_model, import_keras, register_model


@register_model("impala_cnn_keras", ImpalaWidths)
@image_model
def impala_cnn_keras(observation_space: Box, options: ImpalaWidths) -> Any:
    """The IMPALA CNN in Keras 3. It can be exported as a TensorFlow SavedModel."""
    keras = import_keras()
    layers = keras.layers
    frames = keras.Input(observation_space.shape, dtype="uint8")
    images = layers.Rescaling(1 / 255)(frames)
    for channels in options.channels:
        images = layers.Conv2D(channels, 3, padding="same")(images)
        images = layers.MaxPooling2D(3, strides=2, padding="same")(images)
        for _ in range(2):
            change = layers.Conv2D(channels, 3, padding="same")(layers.ReLU()(images))
            change = layers.Conv2D(channels, 3, padding="same")(layers.ReLU()(change))
            images = layers.Add()([images, change])
    features = layers.Flatten()(layers.ReLU()(images))
    return keras.Model(frames, layers.Dense(options.hidden_size, activation="relu")(features))
