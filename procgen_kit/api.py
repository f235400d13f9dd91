"""The public Python interface: what the files of a workspace import. See docs/extending.md."""

from procgen_kit.compat.old_gym import OldGymGame
from procgen_kit.compat.preprocessors import Preprocessor
from procgen_kit.environments.pools import EnvPoolEnvs
from procgen_kit.environments.spaces import FrameStackSpace, is_image, space_tree
from procgen_kit.environments.vector_env import Rows, Simulator, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError, notify
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.algorithm import Algorithm, LearningAlgorithm
from procgen_kit.learning.batch import Batch, flatten_time, minibatch_indices
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.learning.optimizer import Optimizer
from procgen_kit.learning.policy import Policy, Task, frames_to_float
from procgen_kit.learning.returns import explained_variance, generalized_advantages
from procgen_kit.learning.schedules import Schedule, value_at
from procgen_kit.options import Options
from procgen_kit.plugins.decorators import (
    register_algorithm,
    register_env,
    register_model,
    register_vector_env,
)
from procgen_kit.plugins.extras import import_extra
from procgen_kit.plugins.keras_models import import_keras
from procgen_kit.sampling.callbacks import Callbacks, Episode
from procgen_kit.trees import Tree, leaves, take, tree_map

__all__ = [
    "ActorCritic",
    "Algorithm",
    "Batch",
    "Callbacks",
    "EnvPoolEnvs",
    "Episode",
    "FrameStackSpace",
    "InputError",
    "LearningAlgorithm",
    "LearningConfig",
    "OldGymGame",
    "Optimizer",
    "Options",
    "Policy",
    "Preprocessor",
    "Rows",
    "SamplingConfig",
    "Schedule",
    "Simulator",
    "Step",
    "Task",
    "Tree",
    "VectorEnv",
    "VectorWrapper",
    "explained_variance",
    "flatten_time",
    "frames_to_float",
    "generalized_advantages",
    "import_extra",
    "import_keras",
    "is_image",
    "leaves",
    "minibatch_indices",
    "notify",
    "register_algorithm",
    "register_env",
    "register_model",
    "register_vector_env",
    "space_tree",
    "take",
    "tree_map",
    "value_at",
]
