"""The flags of the commands."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _text(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help)


_FILE = _text("FILE", "The experiment file.", "-f", "--config-file")
File = Annotated[Path, _FILE]
OptionalFile = Annotated[Path | None, _FILE]
Overrides = Annotated[
    list[str] | None, _text("PATH=VALUE", "Change one key, as in config.lr=5e-4.", "--set")
]
Seeds = Annotated[
    list[int] | None,
    typer.Option("-s", "--seed", min=0, help="The seed. Repeat it for one trial per seed."),
]
LocalDir = Annotated[str | None, _text("DIR", "Where results go.  [default: ~/ray_results]")]
UploadDir = Annotated[str | None, _text("URI", "Keep a copy of the results, as at s3://bucket/x.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue from the newest valid checkpoint.")
]
NoMlflow = Annotated[
    bool,
    typer.Option("--no-mlflow", envvar="PROCGEN_KIT_NO_MLFLOW", help="Do not track in MLflow."),
]
Wandb = Annotated[str | None, _text("PROJECT", "Also log to this Weights & Biases project.")]
Verbose = Annotated[int, typer.Option("-v", count=True, help="A line per result. -vv: all of it.")]
InProcess = Annotated[
    bool, typer.Option("--in-process", help="Train without Ray, for debuggers and profilers.")
]

RayAddress = Annotated[str | None, _text("HOST:PORT", "Join this Ray cluster, or `auto`.")]
RayCpus = Annotated[int | None, typer.Option(min=1, help="Use this many CPUs.")]
RayGpus = Annotated[int | None, typer.Option(min=0, help="Use at most this many GPUs.")]
RayNodes = Annotated[int | None, typer.Option(min=1, help="Emulate a cluster on this machine.")]
RayStore = Annotated[int | None, typer.Option(min=80_000_000, help="Bytes for Ray's object store.")]

Key = Annotated[str | None, _text("VALUE", "Sets the experiment's key of this name.")]
Section = Annotated[
    str | None, _text("JSON", "Sets keys in the experiment's section of this name.")
]
Name = Annotated[str | None, _text("NAME", "The experiment's name.  [default: the file's]")]
Retired = Annotated[str | None, typer.Option(hidden=True)]
RetiredSwitch = Annotated[bool, typer.Option(hidden=True)]

_CHECKPOINT = typer.Argument(
    help="A checkpoint, a folder above some for the newest, or `pretrained:GAME`."
)
CheckpointPath = Annotated[str, _CHECKPOINT]
OptionalCheckpointPath = Annotated[str | None, _CHECKPOINT]
NewestOf = Annotated[
    Path | None, _text("FILE", "Instead of PATH: this experiment's newest.", "-f", "--config-file")
]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best checkpoint instead.")]
Episodes = Annotated[
    int | None, typer.Option(min=0, help="How many to play in each game.  [default: 5]")
]
Levels = Annotated[str | None, _text("0-199,512", "Instead: play each of these levels once.")]
Steps = Annotated[int, typer.Option(min=0, help="Instead: whole episodes up to this many steps.")]
RolloutSeed = Annotated[int | None, typer.Option(min=0, help="Decides levels and actions.")]
RolloutConfig = Annotated[str, _text("JSON", "Changes to explore, env_config or horizon.")]
Device = Annotated[
    str | None, _text("NAME", "cpu, cuda, cuda:1 or mps.  [default: a usable cuda, or cpu]")
]
Noise = Annotated[
    list[float] | None,
    typer.Option(
        min=0,
        help="The chance of a random choice, or the deviation of a continuous action that spans"
        " -1 to 1. Repeat it, and episodes take the levels in turn.",
    ),
]
JsonFile = Annotated[Path | None, _text("FILE", "Write the results here.", "--json")]
VideoDir = Annotated[Path | None, _text("DIR", "Write an MP4 of each episode here.")]
Monitor = Annotated[bool, typer.Option("--monitor", help="The same as --video-dir videos.")]
Opponent = Annotated[str | None, _text("PATH", "The other player: a checkpoint, or `random`.")]
OtherEnv = Annotated[str | None, _text("NAME", "Play in another env with the same spaces.")]
Out = Annotated[Path | None, _text("FILE", "Pickle every transition to this file.")]
SaveInfo = Annotated[bool, typer.Option("--save-info", help="With --out: keep each step's info.")]
UseShelve = Annotated[bool, typer.Option("--use-shelve", help="With --out: write a shelf.")]
TrackProgress = Annotated[
    bool, typer.Option("--track-progress", help="With --out: count episodes in a file beside it.")
]
