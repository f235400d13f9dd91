"""A `TFModelV2`, built in TensorFlow and traced into graphs."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from procgen_kit import cpu
from procgen_kit.environments.spaces import examples, space_tree
from procgen_kit.errors import InputError, describe
from procgen_kit.plugins.old_tensorflow import import_tensorflow
from procgen_kit.trees import Tree, leaves, tree_map

_HELP = "See docs/migration.md#tensorflow-models."
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")


class TracedModel:
    """Holds a model's variables, and its `forward` and `value_function` as one graph for each mode.

    Ray 0.8 also ran `forward` only to build a graph, so its Python code is not run again.
    """

    def __init__(self, make_model: Callable[[Space[Any]], Any], space: Space[Any]) -> None:
        """`make_model` calls the class with the observation space that Ray 0.8 would pass."""
        self.tf = tf = _start_tensorflow()
        self._make_model, self._space = make_model, space
        self.lock = threading.Lock()
        self.assigned: dict[int, torch.Tensor] = {}
        """The value that each of `variables`, by its index, is known to hold."""
        with _version_1_shapes(tf):
            self.model = make_model(_flattened(space))
            _check_supported(self.model)
            self._scope = tf.Module()  # It keeps what `tf.layers` and `tf.get_variable` create.
            self._graphs = {is_training: self._trace(is_training) for is_training in (False, True)}

        registered = self.model.variables()
        used = [each for graph in self._graphs.values() for each in _in_order_of_use(graph)]
        self.variables = list({each.ref(): each for each in (*registered, *used)}.values())
        frozen = {each.ref() for each in registered}
        frozen -= {each.ref() for each in self.model.trainable_variables()}
        self.is_trained = [each.trainable and each.ref() not in frozen for each in self.variables]

        learning = self._graphs[True].graph
        definition = learning.as_graph_def()
        nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
        self.is_random = any(word in node.op for node in nodes for word in _RANDOM_OPS)
        self.bytes_per_sample = _activation_bytes(learning)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedModel":
        """Build the model again, since a copy such as a target network holds other weights."""
        return TracedModel(self._make_model, self._space)

    def __call__(self, observations: Tree, is_training: bool) -> Any:
        """Return `[batch, outputs + 1]`: the action distribution's parameters, then the value."""
        tf = self.tf
        parts = leaves(tree_map(lambda _, part: part, space_tree(self._space), observations))
        return self._graphs[is_training](*(tf.cast(tf.identity(p), tf.float32) for p in parts))

    def _trace(self, is_training: bool) -> Any:
        tf, model = self.tf, self.model

        @tf.compat.v1.keras.utils.track_tf1_style_variables  # type: ignore[untyped-decorator]
        def forward(_scope: Any, *parts: Any) -> Any:
            given = iter(parts)
            observations = tree_map(
                lambda part: _preprocessed(tf, part, tf.stop_gradient(next(given))),
                space_tree(self._space),
            )
            flat = [tf.reshape(p, [-1, p.shape[1:].num_elements()]) for p in leaves(observations)]
            inputs = {"obs": observations, "obs_flat": tf.concat(flat, 1)}
            outputs, _ = model.forward(inputs | {"is_training": tf.constant(is_training)}, [], None)
            if not outputs.shape.is_compatible_with([None, model.num_outputs]):
                raise ValueError(
                    f"it should give [batch, {model.num_outputs}], not {outputs.shape}"
                )
            values = tf.reshape(model.value_function(), [tf.shape(outputs)[0], 1])
            return tf.concat([tf.cast(outputs, tf.float32), tf.cast(values, tf.float32)], 1)

        signature = [tf.TensorSpec((None, *p.shape[1:])) for p in leaves(examples(self._space, 1))]
        function = tf.function(lambda *parts: forward(self._scope, *parts), autograph=False)
        try:
            return function.get_concrete_function(*signature)
        except Exception as error:
            raise InputError(
                f"{type(model).__name__} fails as a TensorFlow graph: {describe(error)}\n{_HELP}"
            ) from None


def _start_tensorflow() -> Any:
    """Import TensorFlow, and give it this process's share of the cores and a seed from torch."""
    tf = import_tensorflow()
    with contextlib.suppress(RuntimeError):  # They are fixed once it has run anything.
        tf.config.threading.set_intra_op_parallelism_threads(cpu.threads())
        tf.config.threading.set_inter_op_parallelism_threads(cpu.threads())
    if not tf.executing_eagerly():  # The model's file has called `disable_v2_behavior`.
        tf.compat.v1.reset_default_graph()
        tf.compat.v1.enable_v2_behavior()
    tf.random.set_seed(int(torch.randint(2**31, ())))
    return tf


@contextlib.contextmanager
def _version_1_shapes(tf: Any) -> Iterator[None]:
    """Let `x.get_shape()[-1].value` work, as the 2020 kit's own model needs."""
    tf.compat.v1.disable_v2_tensorshape()
    try:
        yield
    finally:
        tf.compat.v1.enable_v2_tensorshape()


def _check_supported(model: Any) -> None:
    if len(model.get_initial_state()):
        raise InputError("a recurrent TFModelV2 cannot run here. Use stacked_procgen_env.")
    if not model.custom_loss.__module__.startswith("ray."):
        raise InputError(
            f"{type(model).__name__}.custom_loss would not be called. Remove it, or add its term to"
            " an algorithm's loss: see docs/migration.md#port-a-trainer."
        )


def _flattened(space: Space[Any]) -> Space[Any]:
    """Return the space as Ray 0.8's default preprocessor gave it: flat, unless it is an array."""
    if not isinstance(space, spaces.Dict | spaces.Tuple | spaces.Discrete):
        return space
    size = sum(
        int(part.n) if isinstance(part, spaces.Discrete) else math.prod(part.shape)
        for part in leaves(space_tree(space))
    )
    flat: Any = spaces.Box(-np.inf, np.inf, (size,), np.float32)
    if not isinstance(space, spaces.Discrete):
        flat.original_space = space
    return flat  # type: ignore[no-any-return]


def _preprocessed(tf: Any, space: Space[Any], part: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return tf.one_hot(tf.cast(part, tf.int32) - int(space.start), int(space.n))
    return part


def _in_order_of_use(function: Any) -> list[Any]:
    """Return a traced function's variables. Its own list is in another order in each process."""
    by_handle = {id(variable.handle): variable for variable in function.variables}
    return [by_handle[id(each)] for each in function.captured_inputs if id(each) in by_handle]


def _activation_bytes(graph: Any) -> int:
    """Estimate what the backward pass keeps for one sample: the inputs of each layer."""
    kept = {
        tensor.name: tensor.shape[1:].num_elements() or 0
        for operation in graph.get_operations()
        if operation.type.startswith(("Conv", "Depthwise", "MatMul", "MaxPool", "FusedBatchNorm"))
        for tensor in operation.inputs
        if tensor.shape.rank and tensor.shape[0] is None
    }
    return 4 * sum(kept.values())
