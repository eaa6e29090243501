"""Joining the other processes of a launch, through accelerate.

accelerate finds the device and connects the processes, under any launcher. It does not wrap the networks or the
optimiser: its wrapper needs every process to make the same number of backward passes.
"""

import atexit
import gc
import os
import re
import shutil
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.sharded import Sharded
from diffusion_rl.parallel.strategy import Parallel, Replicated

log = redaction.logger(__name__)

# Long enough for one process to wait while another saves or downloads a large model.
_TIMEOUT = timedelta(hours=1)
_NEW_CUDA, _OLD_CUDA = "cu130", "cu126"  # of which the second has no kernels for RTX 50 cards
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def connect() -> Parallel:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    # Unless it is told that there is no GPU, accelerate makes each CPU process a run of its own.
    state = PartialState(cpu=_wants_cpu() or not torch.accelerator.is_available(), timeout=_TIMEOUT)
    if launched > 1 and state.num_processes != launched:
        raise InputError(
            f"WORLD_SIZE is {launched}, but the processes did not connect; use torchrun or accelerate launch"
        )
    device = torch.empty(0, device=state.device).device  # spelled as tensors spell it, so that it compares equal
    return Replicated(device, Processes(state.process_index, state.num_processes, _cpu_group(state.num_processes)))


@cache
def _cpu_group(processes: int) -> Any:
    if processes == 1 or dist.get_backend() == "gloo":
        return None
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def check_is_launched_together(processes: Processes) -> None:
    """Tasks that know nothing of each other would all train in one folder."""
    name = next((name for name in _TASK_COUNTS if name in os.environ), None)
    if name and os.environ[name] != "1" and processes.count == 1 and "WORLD_SIZE" not in os.environ:
        raise InputError(
            f"{name} is {os.environ[name]}, but these tasks are not connected. Start one task for each machine, and "
            "in it torchrun, as docs/hardware.md shows. If each task is a run of its own, set WORLD_SIZE=1"
        )


def with_sharding(parallel: Parallel, sharding: str | None) -> Parallel:
    if sharding is None:
        return parallel
    if parallel.processes.count == 1:
        log.info("train.sharding: there is one process, so it holds the whole model")
        return parallel
    return Sharded.over(parallel, within_machines=sharding == "hsdp")


def _wants_cpu() -> bool:
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return hides_gpus or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def warn_of_an_unusable_gpu(device: torch.device) -> None:
    if device.type == "cpu" and shutil.which("nvidia-smi") and not _wants_cpu():
        if torch.version.cuda is None:
            remedy = _remedy("is a build for the CPU alone, as PyPI's is on Windows", _NEW_CUDA)
        else:
            remedy = _remedy("cannot use it, and it may be too old", _OLD_CUDA)
        log.warning("THIS WILL RUN ON THE CPU. The machine has NVIDIA's driver, but %s", remedy)
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        built_for = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
        lacks_kernels = f"has no kernels for {torch.cuda.get_device_name(device)}"
        if 10 * major + minor < min(built_for, default=0):
            log.warning("THIS GPU IS TOO OLD: %s", _remedy(lacks_kernels, _OLD_CUDA))
        elif built_for and major > max(built_for) // 10:
            log.warning("THIS GPU IS TOO NEW: %s", _remedy(lacks_kernels, _NEW_CUDA))


def _remedy(problem: str, build: str) -> str:
    return (
        f"torch {torch.__version__} {problem}. Install another build: "
        f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    )


def memory_of(device: torch.device) -> int | None:
    """The bytes of a GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return torch.mps.recommended_max_memory() if device.type == "mps" else None


@atexit.register
def _disconnect() -> None:
    # gloo aborts at exit unless it is closed; closing NCCL after a failure would wait for the others for ever.
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo":
        gc.collect()  # sharded networks hold the groups too
        dist.destroy_process_group()
