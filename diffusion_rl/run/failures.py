"""Failures of the machine, put in words that say what to do."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from diffusion_rl.errors import RunError


@contextmanager
def explained_failures() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise RunError(
            "out of memory. Lower train.micro_batch_size and sample.batch_size, or set unet.gradient_checkpointing; "
            "none of them changes the result, so the run can continue with --resume"
        ) from error
    except (OSError, SafetensorError) as error:
        full = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if getattr(error, "errno", None) not in full and not any(f"os error {number}" in str(error) for number in full):
            raise
        raise RunError(
            f"the disk is full ({error}). Earlier checkpoints are intact; make room and use --resume"
        ) from error
