"""Where torch's threads run. Unlike its neighbours, this module is imported before torch."""

import os
import shutil
import sys

_BINDING = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "cores"}


def bind_threads() -> None:
    """Give each of torch's threads its own core. Some virtual machines would leave them all on one.

    OpenMP reads its settings as torch is imported. Nothing is done on a machine with a GPU, among several
    processes, or where the user has any OpenMP setting of their own.
    """
    is_set_up = any(name.startswith(("OMP_", "GOMP_", "KMP_")) for name in os.environ) or "WORLD_SIZE" in os.environ
    if sys.platform != "linux" or "torch" in sys.modules or is_set_up or shutil.which("nvidia-smi"):
        return
    cores = os.sched_getaffinity(0)
    os.environ.update(_BINDING)
    import torch  # noqa: F401

    # OpenMP has bound this thread too. Data loaders and other children must inherit neither that nor the settings.
    os.sched_setaffinity(0, cores)
    for name in _BINDING:
        del os.environ[name]
