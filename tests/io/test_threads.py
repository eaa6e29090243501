import os
import subprocess
import sys

import pytest

CORES = os.sched_getaffinity(0) if sys.platform == "linux" else set()
PROGRAM = """
import os
from diffusion_rl import cli
cli.shutil.which = lambda name: None
cli.bind_threads()
import torch
torch.ones(2**22).exp()
cores = [len(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")]
print(len(os.sched_getaffinity(0)), min(cores), torch.get_num_threads(), "OMP_PROC_BIND" in os.environ)
"""


@pytest.mark.slow
@pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")
@pytest.mark.parametrize("own", [{}, {"OMP_DYNAMIC": "false"}], ids=["bound", "left to the user"])
def test_torchs_threads_are_bound_and_nothing_that_children_inherit_is(own):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "MKL_"))}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=plain | own, text=True)
    main, narrowest, threads, is_inherited = output.split()
    assert int(main) == len(CORES)
    assert is_inherited == "False"
    assert int(threads) > 1
    assert (int(narrowest) < len(CORES)) == (not own)
