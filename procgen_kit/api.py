"""The public Python interface: what the files of a workspace import. See docs/extending.md."""

from procgen_kit.checkpoints.safe_pickle import register_saved_types
from procgen_kit.datasets.config import InputOptions
from procgen_kit.datasets.demonstrations import Demonstrations
from procgen_kit.environments.images import holds_pixels, image_shape
from procgen_kit.environments.old_gym import OldGymGame
from procgen_kit.environments.pools import EnvPoolEnvs
from procgen_kit.environments.spaces import AgentSpace, FrameStackSpace, is_image, space_tree
from procgen_kit.environments.vector_env import Rows, Simulator, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError, notify
from procgen_kit.games.facts import GAMES
from procgen_kit.games.options import GameOptions
from procgen_kit.games.vector import ProcgenEnvs
from procgen_kit.kernels.stacking import concatenate_channels
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.algorithm import Algorithm, LearningAlgorithm
from procgen_kit.learning.batch import Batch, flatten_time, minibatch_indices
from procgen_kit.learning.blocks import (
    ACTIVATIONS,
    Activation,
    ImpalaWidths,
    ResidualBlock,
    dense_layers,
    orthogonal,
    xavier_init,
)
from procgen_kit.learning.config import CuriosityOptions, Fraction, LearningConfig, SamplingConfig
from procgen_kit.learning.curiosity import Curiosity
from procgen_kit.learning.distributions import (
    ActionDistribution,
    Categorical,
    Gaussian,
    distribution_for,
)
from procgen_kit.learning.encoders import (
    ChannelsLast,
    CombinedEncoder,
    encoder_per_image,
    image_model,
    is_convolvable,
)
from procgen_kit.learning.fused import FusedSequential
from procgen_kit.learning.gvf import GVFOptions
from procgen_kit.learning.hl_gauss import HistogramValueHead, HLGaussOptions
from procgen_kit.learning.independence import independent_samples
from procgen_kit.learning.memory import LstmMemory, Memory
from procgen_kit.learning.normalizers import ValueHead
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.policy import Policy, Task, frames_to_float, over_time
from procgen_kit.learning.returns import explained_variance, generalized_advantages
from procgen_kit.learning.schedules import Schedule, value_at
from procgen_kit.learning.targets import Target
from procgen_kit.options import Added, FilePath, Fixed, Options
from procgen_kit.plugins.decorators import (
    register_algorithm,
    register_env,
    register_model,
    register_vector_env,
)
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import import_keras
from procgen_kit.plugins.preprocessors import Preprocessor
from procgen_kit.replay.algorithm import ExploringPolicy, OffPolicyAlgorithm
from procgen_kit.replay.buffer import Replay
from procgen_kit.replay.config import OffPolicyConfig, PrioritizedOptions, ReplayOptions
from procgen_kit.replay.storage import Slots
from procgen_kit.sampling.callbacks import Callbacks, Episode
from procgen_kit.trees import Tree, leaves, take, to_tensors, tree_map

# As the shipped models that hold them are.
register_saved_types(ResidualBlock, ChannelsLast, CombinedEncoder)

__all__ = [
    "ACTIVATIONS",
    "GAMES",
    "ActionDistribution",
    "Activation",
    "ActorCritic",
    "Added",
    "AgentSpace",
    "Algorithm",
    "Batch",
    "Callbacks",
    "Categorical",
    "Curiosity",
    "CuriosityOptions",
    "Demonstrations",
    "EnvPoolEnvs",
    "Episode",
    "ExploringPolicy",
    "FilePath",
    "Fixed",
    "Fraction",
    "FrameStackSpace",
    "FusedSequential",
    "GVFOptions",
    "GameOptions",
    "Gaussian",
    "HLGaussOptions",
    "HistogramValueHead",
    "ImpalaWidths",
    "InputError",
    "InputOptions",
    "LearningAlgorithm",
    "LearningConfig",
    "LstmMemory",
    "Memory",
    "OffPolicyAlgorithm",
    "OffPolicyConfig",
    "OldGymGame",
    "Optimizer",
    "Options",
    "Policy",
    "Preprocessor",
    "PrioritizedOptions",
    "ProcgenEnvs",
    "Replay",
    "ReplayOptions",
    "ResidualBlock",
    "Rows",
    "SamplingConfig",
    "Schedule",
    "Simulator",
    "Slots",
    "Step",
    "Target",
    "Task",
    "Tree",
    "ValueHead",
    "VectorEnv",
    "VectorWrapper",
    "concatenate_channels",
    "dense_layers",
    "distribution_for",
    "encoder_per_image",
    "explained_variance",
    "flatten_time",
    "frames_to_float",
    "generalized_advantages",
    "holds_pixels",
    "image_model",
    "image_shape",
    "import_extra",
    "import_keras",
    "independent_samples",
    "is_convolvable",
    "is_image",
    "leaves",
    "minibatch_indices",
    "notify",
    "orthogonal",
    "over_time",
    "register_algorithm",
    "register_env",
    "register_model",
    "register_saved_types",
    "register_vector_env",
    "space_tree",
    "take",
    "to_tensors",
    "tree_map",
    "value_at",
    "xavier_init",
]
