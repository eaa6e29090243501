"""The device and the processes, through accelerate."""

import atexit
import ctypes
import os
import platform
from dataclasses import dataclass
from datetime import timedelta

import torch
from accelerate import PartialState

from diffusion_rl.errors import InputError
from diffusion_rl.parallel.processes import Processes

# Long enough for one process to wait while another saves or downloads a large model.
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    processes: Processes


def start_runtime() -> Runtime:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    # Unless it is told that there is no GPU, accelerate makes each CPU process a run of its own.
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not torch.accelerator.is_available()
    state = PartialState(cpu=cpu, timeout=_TIMEOUT)
    if state.num_processes != launched and launched > 1:
        raise InputError(
            f"WORLD_SIZE is {launched}, but the processes did not connect; use torchrun or accelerate launch"
        )
    device = torch.device("cpu") if state.device.type == "cpu" else torch.empty(0, device=state.device).device
    if device.type == "cpu":
        keep_freed_memory(32 * 2**20)
    return Runtime(device, Processes(state.process_index, state.num_processes))


def keep_freed_memory(largest_bytes: int) -> None:
    """Have glibc reuse freed blocks up to this size: faster than new pages from the kernel, but it leaves holes."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, largest_bytes)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


@atexit.register
def _disconnect() -> None:
    # gloo aborts at exit unless it is closed; closing NCCL after a failure would wait for the others for ever.
    if (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_backend() == "gloo"
    ):
        torch.distributed.destroy_process_group()
