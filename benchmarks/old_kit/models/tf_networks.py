"""Two networks for `benchmarks.tensorflow_model`, written as models for Ray 0.8 were."""

from typing import Any

from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.misc import normc_initializer
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.utils.framework import try_import_tf

tf = try_import_tf()


class Network(TFModelV2):
    """Puts an action head and a value head on a subclass's `features`."""

    def __init__(
        self, obs_space: Any, action_space: Any, num_outputs: int, model_config: Any, name: str
    ) -> None:
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        frames = tf.keras.layers.Input(obs_space.shape)
        features = self.features(tf.cast(frames, tf.float32) / 255.0)
        heads = [
            tf.keras.layers.Dense(size, kernel_initializer=normc_initializer(scale))(features)
            for size, scale in ((num_outputs, 0.01), (1, 1.0))
        ]
        self.network = tf.keras.Model(frames, heads)
        self.register_variables(self.network.variables)

    def features(self, images: Any) -> Any:
        raise NotImplementedError

    def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> tuple[Any, Any]:
        logits, self._values = self.network(input_dict["obs"])
        return logits, state

    def value_function(self) -> Any:
        return self._values[:, 0]


class Small(Network):
    """Two strided convolutions and a dense layer."""

    def features(self, images: Any) -> Any:
        layers = tf.keras.layers
        images = layers.Conv2D(16, 8, 4, padding="same", activation="relu")(images)
        images = layers.Conv2D(16, 4, 2, activation="relu")(images)
        return layers.Dense(64, activation="relu")(layers.Flatten()(images))


class Impala(Network):
    """The IMPALA CNN."""

    def features(self, images: Any) -> Any:
        layers = tf.keras.layers
        for channels in (16, 32, 32):
            images = layers.Conv2D(channels, 3, padding="same")(images)
            images = layers.MaxPool2D(3, 2, padding="same")(images)
            for _ in range(2):
                change = layers.Conv2D(channels, 3, padding="same")(tf.nn.relu(images))
                images += layers.Conv2D(channels, 3, padding="same")(tf.nn.relu(change))
        return layers.Dense(256, activation="relu")(layers.Flatten()(tf.nn.relu(images)))


ModelCatalog.register_custom_model("tf_small", Small)
ModelCatalog.register_custom_model("tf_impala", Impala)
