"""The commands that take an experiment file. Each imports its work only when it runs."""

from typing import Annotated

import typer

from procgen_kit.cli import flags
from procgen_kit.runtime.settings import allow_cluster


def train(
    file: flags.OptionalFile = None,
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    local_dir: flags.LocalDir = None,
    upload_dir: flags.UploadDir = None,
    resume: flags.Resume = False,
    no_mlflow: flags.NoMlflow = False,
    wandb: flags.Wandb = None,
    verbose: flags.Verbose = 0,
    in_process: flags.InProcess = False,
    ray_address: flags.RayAddress = None,
    ray_num_cpus: flags.RayCpus = None,
    ray_num_gpus: flags.RayGpus = None,
    ray_num_nodes: flags.RayNodes = None,
    ray_object_store_memory: flags.RayStore = None,
    task: Annotated[str | None, typer.Option(hidden=True)] = None,
    experiment_name: flags.Name = None,
    run: flags.Key = None,
    env: flags.Key = None,
    config: flags.Section = None,
    stop: flags.Section = None,
    checkpoint_freq: flags.Key = None,
    checkpoint_at_end: Annotated[bool, typer.Option("--checkpoint-at-end", hidden=True)] = False,
    keep_checkpoints_num: flags.Key = None,
    num_samples: flags.Key = None,
    restore: flags.Key = None,
    torch: flags.RetiredSwitch = False,
    eager: flags.RetiredSwitch = False,
    trace: flags.RetiredSwitch = False,
    queue_trials: flags.RetiredSwitch = False,
    ray_memory: flags.Retired = None,
    ray_redis_max_memory: flags.Retired = None,
) -> None:
    """Train the experiments in a file."""
    if ray_address:
        allow_cluster()
    from procgen_kit.cli import output
    from procgen_kit.cli.launch import RayOptions
    from procgen_kit.cli.shorthand import trials_from_flags
    from procgen_kit.cli.tasks import select_task
    from procgen_kit.cli.train import train
    from procgen_kit.runs.folder import Destination

    retired = {"--torch": torch, "--eager": eager, "--trace": trace, "--queue-trials": queue_trials}
    retired |= {
        "--ray-memory": bool(ray_memory),
        "--ray-redis-max-memory": bool(ray_redis_max_memory),
    }
    if given := [flag for flag, is_given in retired.items() if is_given]:
        output.notice(f"These flags no longer have any effect: {', '.join(given)}.")
    keys = {"run": run, "env": env, "config": config, "stop": stop, "restore": restore}
    keys |= {"checkpoint_freq": checkpoint_freq, "keep_checkpoints_num": keep_checkpoints_num}
    keys |= {"num_samples": num_samples, "checkpoint_at_end": "true" if checkpoint_at_end else None}
    trials = trials_from_flags(file, experiment_name, keys, overrides or [], seeds or [])
    ray = RayOptions(
        ray_address, ray_num_cpus, ray_num_gpus, ray_object_store_memory, ray_num_nodes, in_process
    )
    destination = Destination(local_dir, upload_dir, resume, not no_mlflow)
    if task is not None:  # One of the RayJobs that `kuberay` prints.
        trials, destination = select_task(task, trials, file, destination)
    raise typer.Exit(train(trials, file or "the flags", destination, ray, verbose, wandb=wandb))


def check(
    file: flags.File,
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the trials as JSON.")] = False,
) -> None:
    """Validate a file and show it resolved, without starting Ray."""
    from procgen_kit.cli.check import check

    check(file, overrides or [], seeds or [], as_json)


def kuberay(
    file: flags.File,
    image: Annotated[str, typer.Option(help="An image built from this workspace's Dockerfile.")],
    upload_dir: Annotated[
        str,
        typer.Option(metavar="URI", help="Where results outlive the pods, as in s3://bucket/x."),
    ],
    overrides: flags.Overrides = None,
    seeds: flags.Seeds = None,
    pod_cpus: Annotated[
        int | None,
        typer.Option(min=1, help="Each pod's CPUs. By default 4, or what shares one GPU."),
    ] = None,
) -> None:
    """Print KubeRay RayJobs that train a file on Kubernetes."""
    from procgen_kit.cli.kuberay import print_ray_jobs

    print_ray_jobs(file, overrides or [], seeds or [], image, upload_dir, pod_cpus)
