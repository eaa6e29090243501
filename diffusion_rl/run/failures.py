"""Failures of the machine, put in words that say what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from diffusion_rl.errors import RunError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn a lack of memory or of disk space into a RunError. Other errors pass through."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if _is_out_of_memory(error):
            raise RunError(
                "out of memory. Lower train.micro_batch_size and sample.batch_size, or set "
                "unet.gradient_checkpointing; none of them changes the result, so the run can continue with --resume"
            ) from error
        if _is_disk_full(error):
            raise RunError(
                f"the disk is full ({error}). Earlier checkpoints are intact; make room and use --resume"
            ) from error
        raise


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, RuntimeError) and "can't allocate memory" in str(error)


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return True
    # Libraries written in Rust give the number only in their message.
    names_the_number = any(f"(os error {number})" in str(error) for number in _DISK_FULL)
    return isinstance(error, OSError | SafetensorError) and names_the_number
