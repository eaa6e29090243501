"""Places on the disk that all processes write to."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from diffusion_rl.io.files import scratch
from diffusion_rl.parallel.processes import Processes


@contextmanager
def shared_folder(place: AbstractContextManager[Path], processes: Processes) -> Iterator[Path]:
    """The first process enters `place`, and makes a folder at the path that it gives. All processes get that folder."""
    with place if processes.is_main else nullcontext() as path:
        if path:
            path.mkdir()
        yield Path(processes.from_main(str(path)))
        processes.wait()


def shared_scratch(beside: Path, processes: Processes) -> AbstractContextManager[Path]:
    """A hidden folder, which is deleted afterwards."""
    return shared_folder(scratch(beside), processes)
