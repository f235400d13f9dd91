"""Finding the NVIDIA GPUs that torch can use, or the reason why it can use none."""

import functools
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_DRIVER_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
_BUILD_FOR_OLD_HARDWARE, _BUILD_FOR_NEW_HARDWARE = "cu126", "cu130"
_OLDEST_CAPABILITY, _OLDEST_CAPABILITY_OF_CUDA_13 = (5, 0), (7, 5)


@dataclass(frozen=True)
class Gpus:
    names: tuple[str, ...] = ()
    """Of the usable ones."""
    problem: str | None = None
    """If a GPU is present but unusable: why, and how to fix that."""
    has_bfloat16: bool = False


@functools.cache
def find_gpus() -> Gpus:
    """Look for GPUs without running a kernel, which would reserve memory on one."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Gpus()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # `device_count` alone asks NVML, which also counts GPUs whose driver is too old.
        if not torch.cuda.is_available():
            return Gpus(problem=_why_unavailable(" ".join(str(each.message) for each in caught)))
        cards = [torch.cuda.get_device_properties(at) for at in range(torch.cuda.device_count())]
    for card in cards:
        if not _has_kernels_for((card.major, card.minor)):
            return Gpus(problem=_lacks_kernels(card.name, (card.major, card.minor), len(cards)))
    return Gpus(tuple(card.name for card in cards), None, all(card.major >= 8 for card in cards))


def _why_unavailable(torch_said: str) -> str | None:
    if not any(file.exists() for file in _DRIVER_FILES):
        if not _is_on_the_bus():
            return None
        return (
            "This machine has an NVIDIA GPU, but no driver for it is loaded. Install NVIDIA's"
            " driver until `nvidia-smi` works. A container needs `docker run --gpus all`."
        )
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built without CUDA."
            f" {_reinstall(_BUILD_FOR_OLD_HARDWARE)} A Blackwell or later card needs"
            f" {_BUILD_FOR_NEW_HARDWARE}."
        )
    if "too old" in torch_said:
        is_13 = int(torch.version.cuda.partition(".")[0]) >= 13
        return (
            f"The NVIDIA driver is too old for this torch, which is built for CUDA"
            f" {torch.version.cuda}. Update it to {580 if is_13 else 525} or later."
            + (f" Or keep a driver from 525 on. {_reinstall(_BUILD_FOR_OLD_HARDWARE)}" * is_13)
        )
    cause = torch_said.partition(" (Triggered")[0] or "torch finds no device"
    return (
        f"This machine has NVIDIA's driver, but CUDA does not start: {cause.rstrip('.')}."
        " Check `nvidia-smi` and CUDA_VISIBLE_DEVICES. After a driver update, reboot."
    )


def _is_on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        for device in _PCI_DEVICES.glob("*")
    )


def _has_kernels_for(capability: tuple[int, int]) -> bool:
    """A binary (`sm_`) runs on later cards of its major version, and PTX on all later ones."""
    if torch.version.cuda is None:  # ROCm names its architectures otherwise.
        return True
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(major), int(minor)) <= capability and (kind != "sm" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _lacks_kernels(name: str, capability: tuple[int, int], count: int) -> str:
    is_old = capability < _OLDEST_CAPABILITY_OF_CUDA_13
    fix = _reinstall(_BUILD_FOR_OLD_HARDWARE if is_old else _BUILD_FOR_NEW_HARDWARE)
    return (
        f"torch {torch.__version__} has no kernels for the {name}, whose compute capability is"
        f" {capability[0]}.{capability[1]}."
        f" {'No build of it has.' if capability < _OLDEST_CAPABILITY else fix}"
        + (" CUDA_VISIBLE_DEVICES can hide that card and leave the others." * (count > 1))
    )


def _reinstall(build: str) -> str:
    return f"Install torch's {build} build: `TORCH_BUILD={build} ./run.sh --setup`."
