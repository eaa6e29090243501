"""Settings of the whole Python process, and failures of the machine in words that say what to do."""

import ctypes
import errno
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import diffusers
import transformers
from huggingface_hub import utils as hub
from safetensors import SafetensorError

from diffusion_rl.errors import RunError, is_out_of_memory
from diffusion_rl.io.messages import show_messages
from diffusion_rl.parallel.launch import connect, warn_of_an_unusable_gpu
from diffusion_rl.parallel.strategy import Parallel

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


@contextmanager
def explained_failures() -> Iterator[None]:
    """Turn a lack of memory or of disk space into a RunError. Other errors pass through."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise RunError(
                "out of memory. Try model.quantize, a lower sample.batch_size or sample.size, or unet.lora; and see "
                "whether another program is using the GPU"
            ) from error
        if _is_disk_full(error):
            raise RunError(
                f"the disk is full ({error}). Earlier checkpoints are intact; make room and resume the run"
            ) from error
        raise


def _is_disk_full(error: Exception) -> bool:
    if isinstance(error, OSError) and error.errno in _DISK_FULL:
        return True
    # Libraries written in Rust give the number only in their message.
    names_the_number = any(f"(os error {number})" in str(error) for number in _DISK_FULL)
    return isinstance(error, OSError | SafetensorError) and names_the_number
