"""Sending values between processes as JSON and safetensors, in tensors of bytes. Nothing is pickled."""

import json
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from diffusion_rl.parallel.nested import join, split

_LENGTH_BYTES = 8


def all_gather(item: object, device: torch.device) -> list[Any]:
    """Every process's item, with its tensors on the CPU."""
    own = torch.frombuffer(_encode(item), dtype=torch.uint8)
    lengths = all_gather_numbers([len(own)], device)
    longest = max(length for (length,) in lengths)
    parts = _all_gather(torch.nn.functional.pad(own, (0, longest - len(own))), device)
    return [_decode(part[:length].numpy().tobytes()) for part, (length,) in zip(parts, lengths, strict=True)]


def all_gather_numbers(numbers: list[int], device: torch.device) -> list[list[int]]:
    return [part.tolist() for part in _all_gather(torch.tensor(numbers), device)]


def _all_gather(own: Tensor, device: torch.device) -> list[Tensor]:
    parts = [torch.empty_like(own, device=device) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own.to(device))
    return [part.cpu() for part in parts]


def _encode(item: object) -> bytearray:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(split(item, tensors)).encode()
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}  # none may be shared
    return bytearray(len(text).to_bytes(_LENGTH_BYTES) + text + safetensors.torch.save(copies))


def _decode(message: bytes) -> Any:
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])
    return join(json.loads(message[_LENGTH_BYTES:end]), safetensors.torch.load(message[end:]))
