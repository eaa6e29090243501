"""Randomness that is derived from what it is for, so that it needs no saving and ignores batching."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed from a key such as (seed, purpose, step, global sample index)."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def generator(*key: int | str) -> Generator:
    """A CPU generator: its draws are the same whatever device they are used on."""
    return Generator().manual_seed(derive_seed(*key))


def generators_for(indices: Sequence[int], *key: int | str) -> list[Generator]:
    """A generator for each of the samples with these global indices."""
    return [generator(*key, index) for index in indices]


def permutation(length: int, *key: int | str) -> list[int]:
    return torch.randperm(length, generator=generator(*key)).tolist()


def randint(high: int, rng: Generator) -> int:
    return int(torch.randint(high, (), generator=rng))


def randint_between(least: int, greatest: int, rng: Generator) -> int:
    return least + randint(greatest - least + 1, rng)


def normal(generators: Sequence[Generator], shape: Sequence[int]) -> Tensor:
    """[B, *shape], each row from its own generator."""
    return torch.stack([torch.randn(tuple(shape), generator=rng) for rng in generators])


def normal_like(batch: Tensor, generators: Sequence[Generator]) -> Tensor:
    return normal(generators, batch.shape[1:]).to(batch)


def uniform(generators: Sequence[Generator]) -> Tensor:
    """[B] in [0, 1), each from its own generator."""
    return torch.stack([torch.rand((), generator=rng) for rng in generators])


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Seed the global CPU generator for library code that takes no other, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield
