"""Settings of the whole Python process."""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import diffusers
import transformers
from huggingface_hub import utils as hub

from diffusion_rl.parallel.launch import connect, warn_of_an_unusable_gpu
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
    warn_of_an_unusable_gpu(parallel.device)
    shows_downloads = not hub.are_progress_bars_disabled()
    with ExitStack() as restore:
        for logging in (diffusers.utils.logging, transformers.utils.logging):
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
            logging.set_verbosity_error()  # missing weights, which they warn of, are errors here
            logging.disable_progress_bar()
        if shows_downloads:  # transformers has switched the hub's bars off with its own
            hub.enable_progress_bars()
        yield parallel


def keep_freed_memory(largest_bytes: int = 32 * 2**20) -> None:
    """Have glibc reuse freed blocks up to this size: faster than new pages from the kernel, but it leaves holes.

    It cannot be undone, so the command line does it and the Python functions do not.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
