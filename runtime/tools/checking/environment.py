"""The versions and devices that a report of a fault needs. No host, user or path is named."""

import platform
import sys
from contextlib import suppress
from importlib import metadata

import torch
import torch.distributed as dist

from planner import __version__

_PACKAGES = ("torch-npu", "triton", "transformers", "megatron-core", "mindspeed")


def describe_environment(device: torch.device) -> str:
    """Three lines: the software, the device, and the ranks."""
    installed = {"seqplan": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    ranks = f"{dist.get_world_size()}, over {dist.get_backend_config()}" if dist.is_initialized() else "1"
    versions = ", ".join(f"{name} {version}" for name, version in installed.items())
    machine = f"{platform.system()} {platform.machine()}"
    return f"Versions: {versions}\nDevice:   {_describe_device(device)}, on {machine}\nRanks:    {ranks}"


def _describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.get_device_module(device).get_device_name(device)
    if device.type == "npu":
        # Whoever has an NPU has loaded torch_npu.
        return f"{name}, CANN {sys.modules['torch_npu.npu.utils'].get_cann_version() or 'of an unknown version'}"
    return f"{name}, CUDA {torch.version.cuda}" if device.type == "cuda" else str(name)
