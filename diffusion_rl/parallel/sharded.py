"""Training with the denoiser's weights, gradients and optimiser state split over the processes, on torch's FSDP2.

Every pass through a sharded network gathers weights from all processes, so all must make the same passes. But each
process has its own numbers of samples, windows and previews. So before each pass or exchange, the processes tell each
other their pending operation. One is chosen, and the others take part with a made-up input that has no weight in the
loss.
"""

import atexit
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from diffusion_rl.errors import InputError, RunError
from diffusion_rl.parallel.processes import all_gather_numbers
from diffusion_rl.parallel.signals import uninterrupted
from diffusion_rl.parallel.strategy import OtherWeights, Parallel, Pass, PassInputs, is_sharded, own_part, save_tensors


class Action(IntEnum):
    """The kinds of operation. In this order, no graph is half built at a backward pass."""

    EXCHANGE = 0
    BACKWARD = 1
    FORWARD_WITH_GRADIENT = 2
    FORWARD = 3


class PendingOp(NamedTuple):
    """What a process is about to do. All ranks run the highest: no-grad forward, forward, backward, exchange."""

    action: int
    network: int = 0
    weights: int = 0


class _Network(NamedTuple):
    forward: Pass
    made_up: Callable[[], PassInputs]


class Lockstep:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.is_in_a_pass = False
        self._networks: list[_Network] = []
        self._outputs: list[Tensor] = []
        """Those with a graph, since the last backward pass."""

    def add(self, forward: Pass, made_up: Callable[[], PassInputs]) -> Pass:
        self._networks.append(_Network(forward, cache(torch.no_grad()(made_up))))
        return partial(self._agreed_forward, len(self._networks) - 1)

    def _agreed_forward(self, network: int, x: Tensor, t: Tensor, condition: dict[str, Tensor]) -> Tensor:
        action = Action.FORWARD_WITH_GRADIENT if torch.is_grad_enabled() else Action.FORWARD
        op = PendingOp(action, network, OtherWeights.wanted_number)
        with self._turn(op):
            return self._forward(op, (x, t, condition))

    def backward(self, loss: Tensor) -> None:
        with self._turn(PendingOp(Action.BACKWARD)):
            self._backward(loss)

    def before_exchange(self) -> None:
        with self._turn(PendingOp(Action.EXCHANGE)):
            pass

    @contextmanager
    def _turn(self, own: PendingOp) -> Iterator[None]:
        """Take part in the others' passes until all agree on this process's operation."""
        with uninterrupted():
            self.is_in_a_pass = True
            while (chosen := self._highest_op(own)) != own:
                if chosen.action == Action.BACKWARD:
                    self._backward(0.0)
                else:
                    self._forward(chosen, self._networks[chosen.network].made_up())
            yield
            self.is_in_a_pass = False

    def _highest_op(self, own: PendingOp) -> PendingOp:
        pending = all_gather_numbers(list(own), self.group)
        return PendingOp(*max(pending))

    def _forward(self, op: PendingOp, inputs: PassInputs) -> Tensor:
        x, t, condition = inputs
        has_gradient = op.action == Action.FORWARD_WITH_GRADIENT
        if has_gradient:  # FSDP's backward pass depends on which inputs need a gradient, so here all of them do
            x = _needing_a_gradient(x)
            condition = {name: _needing_a_gradient(value) for name, value in condition.items()}
        with torch.set_grad_enabled(has_gradient), OtherWeights.swapped_in(op.weights):
            output = self._networks[op.network].forward(x, t, condition)
        if has_gradient:
            self._outputs.append(output)
        return output

    def _backward(self, loss: Tensor | float) -> None:
        """On one thread, autograd takes the graphs strictly from the last to the first, alike in every process."""
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for output in self._outputs:
                loss = loss + 0 * output.sum()
            self._outputs.clear()
            if isinstance(loss, Tensor):
                loss.backward()


def _needing_a_gradient(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or not tensor.is_floating_point():
        return tensor
    return tensor.detach().requires_grad_()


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
        if parallel.device.type == "cpu":
            # torch caches a mesh for ever, and newer ones hold their groups, which could then not be closed at exit.
            atexit.register(getattr(mesh, "_pg_registry", {}).clear)
        lockstep = Lockstep(parallel.processes.group)
        processes = replace(parallel.processes, before_exchange=lockstep.before_exchange)
        return cls(parallel.device, processes, mesh, lockstep)

    def place_block(self, block: nn.Module, dtype: torch.dtype) -> None:
        """Trained weights are gathered in `dtype`, which halves the traffic. Gradients are summed in fp32."""
        trains_whole = all(parameter.requires_grad for parameter in block.parameters())
        gathered_as = dtype if trains_whole and dtype != torch.float32 else None
        policy = MixedPrecisionPolicy(gathered_as, gathered_as and torch.float32, cast_forward_inputs=False)
        unit: Any = fully_shard(block, mesh=self.mesh, reshard_after_forward=True, mp_policy=policy)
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
