"""Training with the denoiser's weights, gradients and optimiser state split over the processes, on torch's FSDP2."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from diffusion_rl.errors import InputError, RunError
from diffusion_rl.parallel.lockstep import Lockstep
from diffusion_rl.parallel.shards import is_sharded, own_part
from diffusion_rl.parallel.strategy import Parallel, Pass, PassInputs, save_tensors


@dataclass(frozen=True)
class Sharded(Parallel):
    """Text encoders and VAEs stay whole in every process."""

    is_sharded = True

    mesh: DeviceMesh
    lockstep: Lockstep

    @classmethod
    def over(cls, parallel: Parallel, within_machines: bool) -> "Sharded":
        """With `within_machines`, each machine has a copy of the model, which is split over its processes."""
        count = parallel.processes.count
        if within_machines:
            on_a_machine = _processes_on_a_machine(parallel)
            shape = {"replicate": count // on_a_machine, "shard": on_a_machine}
        else:
            shape = {"shard": count}
        mesh = init_device_mesh(parallel.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        lockstep = Lockstep(parallel.device)
        processes = replace(parallel.processes, before_exchange=lockstep.before_exchange)
        return cls(parallel.device, processes, mesh, lockstep)

    def place_block(self, block: nn.Module) -> None:
        unit: Any = fully_shard(block, mesh=self.mesh, reshard_after_forward=True)
        # Each process's loss is already its share of the mean.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)

    def in_step(self, forward: Pass, made_up: Callable[[], PassInputs]) -> Pass:
        return self.lockstep.add(forward, made_up)

    def backward(self, loss: Tensor) -> None:
        self.lockstep.backward(loss)

    @property
    def is_broken(self) -> bool:
        return self.lockstep.is_in_a_pass

    def updating(self) -> AbstractContextManager[Any]:
        return implicit_replication()  # which lets whole tensors, such as a text encoder's, stand beside sharded ones

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """FSDP has summed those of its own parameters."""
        super().sum_gradients([parameter for parameter in parameters if not is_sharded(parameter)])

    def total_norm(self, tensors: Sequence[Tensor], order: float = 2.0) -> Tensor:
        counted = [own_part(tensor) for tensor in tensors if is_sharded(tensor) or self.processes.is_main]
        own = nn.utils.get_total_norm([part for part in counted if part.numel()], order)
        of_one_copy = self.processes.gather(own[None])[: self.mesh["shard"].size()]
        return torch.linalg.vector_norm(of_one_copy, order).to(self.device)

    def save(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        """torch's writer loses scalars and refuses integers, so it gets only the sharded tensors."""
        sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
        whole = {name: tensor for name, tensor in tensors.items() if name not in sharded}
        parts = path.with_suffix(".parts")
        if sharded:
            self._write_shards(sharded, parts)
        if not self.processes.is_main:
            return
        if not sharded:
            save_tensors(whole, path)
            return
        (joined,) = parts.glob("*.safetensors")
        if whole:
            shutil.rmtree(parts / "sharded")
            save_tensors(load_file(joined) | whole, path)  # the joined file is mapped, and not read into memory
        else:
            joined.rename(path)
        shutil.rmtree(parts)

    def _write_shards(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        """Each process writes its own shards, and the first one joins the files on the disk, a tensor at a time."""
        writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=True)
        self.processes.wait()
        try:
            dcp.save({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, storage_writer=writer)
        except dcp.CheckpointException as failure:  # which every process gets
            error, _ = next(iter(failure.failures.values()))
            raise RunError(f"cannot write {folder.stem}.safetensors: {error}") from None

    def whole_weights(self, weights: Mapping[str, Tensor], spare_file: Path) -> dict[str, Tensor]:
        """They are mapped from a file, so they need not fit in memory."""
        self.save(weights, spare_file)
        return load_file(spare_file) if self.processes.is_main else {}


def _processes_on_a_machine(parallel: Parallel) -> int:
    counts = set(parallel.processes.gather_objects(int(os.environ.get("LOCAL_WORLD_SIZE", "0"))))
    if len(counts) > 1 or 0 in counts:
        raise InputError('train.sharding = "hsdp" needs torchrun, with the same number of processes on each machine')
    return counts.pop()
