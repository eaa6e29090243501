"""The failures that reach the user as a message with no traceback. Their messages hold no secret."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from diffusion_rl.redaction import redact

OUT_OF_MEMORY = "out of memory"
IN_A_MICRO_BATCH = "in a micro-batch"
_ALLOCATION_FAILED = re.compile(r"out of memory|can't allocate memory|not enough memory|CUBLAS_STATUS_ALLOC_FAILED")


class _Redacted(Exception):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in arguments))


class InputError(_Redacted, ValueError):
    """A bad config, file or argument. The command exits with code 2."""


class RunError(_Redacted, RuntimeError):
    """A run that started and could not finish. The command exits with code 1."""


class RewardError(RunError):
    """A reward gave no usable scores."""


class DivergedError(RunError):
    """The weights can no longer be trained, so they are neither saved nor exported."""


class ChangedError(InputError):
    """A run's settings, data or base model are not those that its checkpoint was made with."""


class OutOfMemory(RunError):
    """All processes know that one has run out of memory."""

    def __init__(self, in_a_micro_batch: bool, outcome: str) -> None:
        """The `outcome` is a sentence on what was saved."""
        super().__init__(OUT_OF_MEMORY)
        self.in_a_micro_batch = in_a_micro_batch
        self.outcome = outcome


def is_out_of_memory(error: BaseException) -> bool:
    """The allocators of the CPU and of a Mac raise a plain RuntimeError."""
    if isinstance(error, RunError):  # which may quote a server's own trouble
        return str(error) == OUT_OF_MEMORY
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_ALLOCATION_FAILED.search(str(error)))


@contextmanager
def micro_batches() -> Iterator[None]:
    """Mark a lack of memory in the block as one that smaller micro-batches would help."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(IN_A_MICRO_BATCH)
        raise
