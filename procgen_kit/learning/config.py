"""The `config` keys that algorithms share. Names and defaults are RLlib's where it has them."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from procgen_kit.learning.schedules import Schedule
from procgen_kit.options import Added, CheckpointPath, Fixed, Options

Fraction = Annotated[float, Field(ge=0, le=1)]


class CuriosityOptions(Options):
    type: Literal["rnd", "icm"] = "rnd"
    """Random network distillation, or the intrinsic curiosity module."""
    coeff: Schedule = 0.01
    """The weight of the bonus, which is in units of its own deviation."""
    lr: PositiveFloat = 1e-3
    """Of the bonus's networks."""


class PlateauOptions(Options):
    patience: PositiveInt
    """Game steps without a new best `episode_reward_mean`."""
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """Then the learning rate is multiplied by this."""
    min_factor: Fraction = 0.05
    """It never falls below this share of `lr`."""


class SamplingConfig(Options):
    """What any algorithm takes, whether or not it learns."""

    validates_all_values: ClassVar[bool] = True
    """If false, a wrong number may show only when the algorithm is built."""
    supports_pbt: ClassVar[bool] = True
    """Whether another trial's state can be loaded under changed settings."""
    explores_in_rollout: ClassVar[bool] = True
    """If false, rollout has `explore: false` unless it is told otherwise."""
    is_asynchronous: ClassVar[bool] = False
    """Whether remote runners play on while the learner learns, and deliver one by one."""
    takes_lstm: ClassVar[bool] = False
    """Whether the algorithm honours `model.use_lstm`."""
    is_multi_agent: ClassVar[bool] = False
    """Whether the algorithm is for envs with an `AgentSpace`."""

    env_config: dict[str, Any] = {}
    """The env's own options."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Decides the weights, actions and levels. Null draws a fresh one, which is recorded."""
    num_env_runners: NonNegativeInt = 0
    """Processes that sample. With 0 the trial's own process does."""
    num_envs_per_env_runner: PositiveInt = 1
    """Envs that each runner steps as one vector."""
    env_subprocesses: bool = False
    """Give each Python env a process of its own, with observations in shared memory."""
    train_batch_size: PositiveInt = 4000
    """Steps sampled per iteration, rounded up so that each env plays whole fragments."""
    rollout_fragment_length: PositiveInt | Literal["auto"] = "auto"
    """Each env plays a multiple of this many steps per iteration."""
    horizon: PositiveInt | None = None
    """Cut an episode off after this many actions, as a time-out."""
    preprocessor: Annotated[str | None, Fixed()] = None
    """A name from CUSTOM_PREPROCESSORS, applied to each observation."""
    explore: bool = True
    """Sample actions. If false, take the most likely one."""
    normalize_actions: Annotated[bool, Fixed()] = True
    """The policy's continuous actions span -1 to 1 and are stretched to the env's bounds."""
    normalize_half_bounded_actions: Annotated[
        bool, Added(before=False, affects_procgen=False), Fixed()
    ] = True
    """With `normalize_actions`, shift an action with only one bound so that its span ends there."""
    clip_actions: bool = True
    """Clip continuous actions to the env's bounds."""
    evaluation_config: dict[str, Any] = {}
    """For rollout: `explore`, `temperature`, `env_config`, `horizon`, `opponent` and `player`."""
    evaluation_interval: NonNegativeInt | None = None
    """Roll out after every so many iterations, on held-out levels if training has a fixed set."""
    evaluation_duration: PositiveInt = 10
    """Episodes in each such evaluation."""
    min_sample_timesteps_per_iteration: NonNegativeInt = 0
    """An iteration goes on sampling and learning until it has played this many steps."""
    min_time_s_per_iteration: NonNegativeFloat = 0
    """The same, for seconds."""
    env_timeout_s: PositiveFloat | None = 60
    """An env that takes longer than this over one step is renewed."""
    metrics_num_episodes_for_smoothing: PositiveInt = 100
    """Results average at least this many of the latest episodes."""
    num_cpus_for_main_process: NonNegativeFloat = 1
    """CPUs reserved for the trial's own process. It also uses those that no other trial needs."""
    num_cpus_per_env_runner: NonNegativeFloat = 1
    """CPUs reserved for each remote runner."""
    num_gpus_per_env_runner: Fraction = 0
    """The share of a GPU on which each remote runner chooses actions."""
    num_gpus_per_learner: Fraction = 0
    """The share of a GPU on which the learner, and a runner in its process, compute."""

    @property
    def num_envs(self) -> int:
        """Over all runners."""
        return max(self.num_env_runners, 1) * self.num_envs_per_env_runner

    @property
    def whole_batch_size(self) -> int:
        """`train_batch_size`, rounded up."""
        fragment = 1 if self.rollout_fragment_length == "auto" else self.rollout_fragment_length
        unit = fragment * (self.num_envs_per_env_runner if self.is_asynchronous else self.num_envs)
        return -(-self.train_batch_size // unit) * unit

    def round_length(self, envs: int) -> int:
        """The steps that each env plays for one call of `learn`, when so many share the work."""
        return -(-self.train_batch_size // envs)

    @property
    def reads_ray_data(self) -> bool:
        """Whether training runs Ray Data tasks, which need CPUs beside the trial's."""
        return False

    @classmethod
    def built_in_model_keys(cls, model: dict[str, Any]) -> tuple[str, ...]:
        """Return the keys of a `model` section that RLlib builds, and otherwise none."""
        return ()

    @classmethod
    def check_old_keys(cls, config: dict[str, Any], is_old: bool) -> None:
        """Refuse or note the keys of Ray 0.8 that this algorithm accepts with another meaning."""


class LearningConfig(SamplingConfig):
    """What any algorithm that trains a network takes."""

    model: Annotated[dict[str, Any], Fixed()] = {}
    """The network: `custom_model`, its `custom_model_config`, and `vf_share_layers`."""
    encoder_from: CheckpointPath | None = None
    """A checkpoint of any algorithm, a folder above some, or `pretrained:GAME`, whose model this
    one starts from."""
    policy_from: CheckpointPath | None = None
    """The same for the whole policy with its heads, as from `BC` to `PPO`."""
    num_learners: NonNegativeInt = 0
    """Processes that share each gradient step. With 0 the trial's own process learns."""
    num_cpus_per_learner: NonNegativeFloat = 1
    """CPUs reserved for each of those."""
    device: Annotated[
        Literal["auto", "cpu", "cuda", "mps"] | None, Added(before=None, affects_procgen=False)
    ] = "auto"
    """`auto` (a usable NVIDIA GPU, or else the CPU), `cpu`, `cuda` or `mps`. Null, the default
    in a file that gives `num_gpus_per_learner`, leaves it to that key."""
    gamma: Fraction = 0.99
    """The discount."""
    lr: Schedule = 5e-5
    """The rate, or a schedule: `[[step, value], ...]` or `{cosine: [[step, value], ...]}`."""
    lr_final_factor: Annotated[Fraction, Added(before=1)] = 1
    """The rate falls in a straight line to this share of `lr` as the run nears its `stop`."""
    lr_on_plateau: PlateauOptions | None = None
    """Lower the learning rate whenever the return stops rising."""
    weight_decay: NonNegativeFloat = 0
    """Above 0, the optimiser is AdamW."""
    muon: Annotated[bool, Added(before=False)] = False
    """Train matrices and torch's kernels by Muon, and only the rest by Adam. Both follow `lr`."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to the denominator of Adam's step."""
    grad_clip: PositiveFloat | None = None
    """The largest norm of the whole gradient."""
    micro_batch_size: PositiveInt | Literal["auto"] = "auto"
    """Samples per backward pass, for a loss whose gradient that leaves unchanged."""
    observation_filter: Annotated[Literal["NoFilter", "MeanStdFilter"], Fixed()] = "NoFilter"
    """`MeanStdFilter` standardises observations by their running mean and deviation."""
    clip_rewards: Annotated[bool | PositiveFloat | None, Fixed()] = None
    """Learn from each reward's sign (true), or from rewards clipped to this size."""
    normalize_rewards: Annotated[bool, Fixed()] = False
    """Divide rewards by the deviation of a running discounted return, and clip them to ±10."""
    normalize_rewards_gamma: Fraction = 0.99
    """The discount of that running return."""
    curiosity: CuriosityOptions | None = None
    """Add a bonus for novelty to the rewards that are learnt from."""
    revisit_limit: Annotated[PositiveInt | None, Added(before=None)] = None
    """In training only, truncate an episode once this many steps since its last reward have
    repeated an observation."""
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """`complete_episodes` plays on until each episode that has begun is over."""
    mixed_precision: bool = False
    """The model computes in `bfloat16`, on a GPU from Ampere on or a CPU with AVX-512 BF16."""
    fused_kernels: Annotated[bool, Added(before=True, affects_procgen=False)] = True
    """On a CPU with AVX2, compute the shipped CNNs with kernels that are compiled for it."""
    torch_compile: bool = False
    """On a GPU, compile the model."""
    cuda_graphs: bool = False
    """Where a GPU chooses the actions, record that once and replay it. For PPO and its kin."""
    overlap_inference: bool = False
    """Where a GPU chooses the actions, it does so for half the envs while the others step."""

    @model_validator(mode="after")
    def _gpu_share_decides_the_device(self) -> Self:
        if self.model_fields_set & {"device", "num_gpus_per_learner"} == {"num_gpus_per_learner"}:
            self.device = None
        return self

    @model_validator(mode="after")
    def _mps_stays_in_one_process(self) -> Self:
        if self.device == "mps" and self.num_learners:
            raise ValueError("device: mps needs num_learners: 0")
        return self

    @model_validator(mode="after")
    def _vector_stays_whole(self) -> Self:
        if (self.cuda_graphs or self.overlap_inference) and self.batch_mode == "complete_episodes":
            raise ValueError("cuda_graphs and overlap_inference need batch_mode: truncate_episodes")
        if self.overlap_inference and self.num_envs_per_env_runner < 2:
            raise ValueError("overlap_inference needs at least 2 envs in each runner")
        return self

    @model_validator(mode="after")
    def _has_one_start(self) -> "LearningConfig":
        if self.encoder_from and self.policy_from:
            raise ValueError("policy_from includes the encoder. Remove encoder_from")
        return self
