"""Joining the other processes of a launch, through accelerate.

accelerate finds the device and connects the processes, under any launcher. It does not wrap the networks or the
optimiser: its wrapper needs every process to make the same number of backward passes.
"""

import atexit
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState

from diffusion_rl.errors import InputError
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Parallel, Replicated

# Long enough for one process to wait while another saves or downloads a large model.
_TIMEOUT = timedelta(hours=1)


def connect() -> Parallel:
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    # Unless it is told that there is no GPU, accelerate makes each CPU process a run of its own.
    state = PartialState(cpu=wants_cpu or not torch.accelerator.is_available(), timeout=_TIMEOUT)
    if launched > 1 and state.num_processes != launched:
        raise InputError(
            f"WORLD_SIZE is {launched}, but the processes did not connect; use torchrun or accelerate launch"
        )
    device = torch.empty(0, device=state.device).device  # spelled as tensors spell it, so that it compares equal
    return Replicated(device, Processes(state.process_index, state.num_processes))


@atexit.register
def _disconnect() -> None:
    # gloo aborts at exit unless it is closed; closing NCCL after a failure would wait for the others for ever.
    if dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo":
        dist.destroy_process_group()
