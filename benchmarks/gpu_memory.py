"""Estimate each full-size starter's GPU memory, with no GPU: python -m benchmarks.gpu_memory [STARTER...]

A starter may come with overrides, as in "critic_klein model.quantize=fp8".
The real trainer rolls out, takes a backward pass and draws a preview on fake CUDA tensors, which have shapes and
dtypes but no values, under CUDA's own autocast. The figure is the peak of the bytes that they would hold. It leaves out
the driver's context, the workspaces of kernels and the allocator's slack.
"""

import logging
import sys
import warnings
import weakref
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import full_size
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models import placement
from diffusion_rl.models.placement import frozen_linear_layers
from diffusion_rl.models.sampler import generate
from diffusion_rl.models.text import LanguageEncoder
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Replicated
from diffusion_rl.rewards import collection
from diffusion_rl.training.build import prepare_trainer
from diffusion_rl.training.optimizer import Optimizer
from diffusion_rl.training.state import Ema

aten = torch.ops.aten
GPU = torch.device("cuda:0")
# What `steer` chooses for a card of 12 GB. Distilled klein has the base model's shapes.
STEERED = [
    "critic_klein model.quantize=fp8",
    "critic_klein model.pretrained=Tongyi-MAI/Z-Image model.quantize=fp8 model.few_steps=8 sample.guidance_scale=1",
    "critic_klein model.pretrained=black-forest-labs/FLUX.1-dev model.quantize=nf4",
    "critic_klein model.pretrained=Qwen/Qwen-Image model.quantize=nf4",
    "critic_klein model.pretrained=stabilityai/stable-diffusion-3.5-medium",
]
BITS = {"fp8": 8, "int8": 8, "nf4": 4.127}


class FakeGpu(TorchDispatchMode):
    """Counts the bytes of CUDA tensors. What is read back from them is made up."""

    def __init__(self):
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.storages = weakref.WeakSet()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        target = options.get("device") and torch.device(options["device"]).type
        if target != "cuda" and not any(isinstance(x, FakeTensor) for x in tree_leaves((arguments, options))):
            return operation(*arguments, **options)
        if operation is aten._local_scalar_dense.default:
            return 0.5 if arguments[0].is_floating_point() else arguments[0].dtype == torch.bool
        if operation is aten._to_copy.default and target == "cpu":
            return torch.rand(arguments[0].shape).to(options.get("dtype", arguments[0].dtype))
        with self.fake:
            result = operation(*arguments, **options)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and (storage := tensor.untyped_storage()) not in self.storages:
                self.storages.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, change):
        self.held += change
        self.peak = max(self.peak, self.held)


def efficient_attention(query, key, value, attn_mask=None, **_):
    """The kernel that a GPU would choose. Without a GPU to ask, torch chooses the one that keeps all scores."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    inputs = [x.to(dtype) for x in (query, key, value)]
    return aten._scaled_dot_product_efficient_attention(*inputs, None, True)[0]


class Unpacking(torch.autograd.Function):
    """A quantised layer's product, for which its matrix is unpacked in each direction."""

    @staticmethod
    def forward(context, x, shape):
        context.shape = shape
        return x @ x.new_empty(shape).T

    @staticmethod
    def backward(context, gradient):
        return gradient @ gradient.new_empty(context.shape), None


def quantize(block, kind_of, dtype):
    for name, layer in frozen_linear_layers(block).items():
        if kind_of(name) is None:
            continue
        shape = layer.weight.shape
        layer.weight = torch.nn.Parameter(
            torch.empty(int(shape.numel() * BITS[kind_of(name)] / 8), dtype=torch.uint8), False
        )
        layer.forward = lambda x, shape=shape: Unpacking.apply(x.to(dtype), shape)


def offloaded(encoder, prompts):
    """A large text encoder is not on the GPU while the denoiser runs. Every prompt is taken to be of full length."""
    width = encoder.network.config.get_text_config().hidden_size * (3 if "Klein" in type(encoder).__name__ else 1)
    encoder._cache.update(dict.fromkeys(prompts, torch.zeros(encoder.length, width, dtype=torch.bfloat16)))


def move(module, *_, **__):
    """`Module.to(GPU)`, which cannot swap fake tensors."""
    for layer in module.modules():
        for name, weight in layer.named_parameters(recurse=False):
            if not weight.is_cuda:
                setattr(layer, name, torch.nn.Parameter(weight.detach().to(GPU), weight.requires_grad))
        for name, buffer in layer.named_buffers(recurse=False):
            setattr(layer, name, buffer.to(GPU))
    return module


def as_index(index):
    """torch would copy a list to the real GPU."""
    return torch.tensor(index, dtype=torch.long) if isinstance(index, list) else index


class OnFakeGpu(Replicated):
    def place(self, network):
        move(network)


class AtOnce(Executor):
    """Runs the rewards in this thread, where the fake tensors work."""

    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


@torch.no_grad()
def backward(loss):
    """Autograd's engine asks the driver for streams, so the graph's nodes are called here, the latest first."""
    waiting = {loss.grad_fn: {0: torch.ones_like(loss)}}
    while waiting:
        node = max(waiting, key=lambda node: node._sequence_nr())
        given = waiting.pop(node)
        if hasattr(node, "variable"):  # a leaf, whose gradient the optimiser has made room for
            continue
        gradients = [given.get(slot) for slot in range(len(node._input_metadata))]
        results = getattr(node, "apply", node)(*gradients)
        for (earlier, slot), result in zip(node.next_functions, tree_leaves(results), strict=False):
            if earlier is not None and result is not None:
                wanted = earlier._input_metadata[slot]
                waiting.setdefault(earlier, {})[slot] = result.sum_to_size(wanted.shape).to(wanted.dtype)


def gradient_of(output, x):
    backward(output)
    return (torch.empty_like(x),)


def pretending():
    stack = ExitStack()
    stack.enter_context(full_size.random_models())
    for owner, name, value in [
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "is_bf16_supported", lambda *_, **__: True),
        (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        (torch.utils.checkpoint, "get_device_states", lambda *_: ([], [])),
        (FakeTensor, "__getitem__", lambda x, index: torch.Tensor.__getitem__(x, as_index(index))),
        (FakeTensor, "__setitem__", lambda x, index, value: torch.Tensor.__setitem__(x, as_index(index), value)),
        (torch.autograd, "grad", gradient_of),
        (F, "scaled_dot_product_attention", efficient_attention),
        (full_size, "random_matrix", lambda shape, dtype: torch.empty(shape, dtype=dtype)),
        (full_size.StandIn, "to", move),
        (placement, "quantize", quantize),
        (placement, "find_spec", lambda name: True),
        (LanguageEncoder, "place", lambda encoder, *_: setattr(encoder, "device", GPU)),
        (LanguageEncoder, "_remember", offloaded),
        (collection, "DaemonPool", lambda *_: AtOnce()),
        (collection.Rewards, "require_gradients", lambda *_: None),
        (torch._C, "_current_graph_task_id", lambda: 1),  # so that checkpointed blocks are recomputed once
    ]:
        stack.enter_context(patch.object(owner, name, value))
    return stack


def estimate(starter, *overrides):
    """GiB that are held between updates, GiB at the peak, and the precision."""
    with TemporaryDirectory() as scratch, pretending(), FakeGpu() as gpu:
        raw = full_size.shortened(starter, Path(scratch), overrides=overrides)
        (config,) = full_size.validated(
            raw, sample={"steps": 2 if raw["trainer"]["type"] == "critic" else 3}
        ).resolved_stages()
        parallel = OnFakeGpu(GPU, Processes())
        prepared = prepare_trainer(config, lambda _: {}, parallel, is_new_run=True)
        trainer = prepared.trainer
        optimizer = Optimizer(prepared.parameters, config.train, parallel, fp16=False)
        _average = config.train.ema and Ema(prepared.parameters, config.train.ema)
        _moments = [torch.zeros_like(parameter) for parameter in optimizer.parameters * 2]  # Adam's
        resting = gpu.held
        trainer.begin()
        for batch in islice(next(trainer.updates(0)).batches, 2):
            backward(trainer.loss(batch)["loss"].sum())
        inputs = next(trainer.held_out(config.sample.previews))
        generate(
            trainer.model, config.sample.model_copy(update={"steps": 1}), inputs, generators_for(range(len(inputs)))
        )
        return resting / 2**30, gpu.peak / 2**30, str(trainer.model.dtype).removeprefix("torch.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Starter | Precision | Weights and optimiser, GiB | Peak, GiB |\n|---|---|---|---|")
    for name in sys.argv[1:] or [*full_size.STARTERS, *STEERED]:
        held, peak, precision = estimate(*name.split())
        print(f"| `{name}` | {precision} | {held:.1f} | {peak:.1f} |", flush=True)
