"""The name by which the 2020 kit's files ask for the IMPALA CNN."""

from gymnasium.spaces import Box

from models.impala_cnn_torch import ImpalaCNN, ImpalaOptions
from procgen_kit.api import image_model, notify, register_model


@register_model("impala_cnn_tf", ImpalaOptions)
@image_model
def impala_cnn_tf(observation_space: Box, options: ImpalaOptions) -> ImpalaCNN:
    """The same as impala_cnn_torch. It needs no TensorFlow."""
    notify("impala_cnn_tf is the same architecture in torch. For Keras, see impala_cnn_keras.")
    return ImpalaCNN(observation_space, options)
