"""Settings of the whole Python process."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import diffusers
import transformers

from diffusion_rl.parallel.launch import connect
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.tracking.messages import show_messages

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


@contextmanager
def launched() -> Iterator[Parallel]:
    """Join the other processes, show our messages, and keep the libraries quiet until the block ends."""
    parallel = connect()
    show_messages(parallel.processes.is_main)
    warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # which diffusers passes to the hub's client
    with ExitStack() as restore:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
            logging.set_verbosity_error()  # missing weights, which they warn of, are errors here
            logging.disable_progress_bar()
        yield parallel


def keep_freed_memory(largest_bytes: int = 32 * 2**20) -> None:
    """Have glibc reuse freed blocks up to this size: faster than new pages from the kernel, but it leaves holes.

    It cannot be undone, so the command line does it and the Python functions do not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
