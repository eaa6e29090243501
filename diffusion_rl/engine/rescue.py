"""What a run does when it fails or is stopped: it saves the last finished update, and says how to go on."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from diffusion_rl import redaction
from diffusion_rl.engine.recorder import Recorder
from diffusion_rl.engine.state import TrainingState
from diffusion_rl.errors import DivergedError, InputError, RunError
from diffusion_rl.parallel.processes import PeerError, Processes
from diffusion_rl.parallel.signals import Stopped

log = redaction.logger(__name__)


@contextmanager
def saving_on_failure(state: TrainingState, recorder: Recorder, processes: Processes) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:  # which every process finds at once
        raise DivergedError(f"{error}. {_advice_after_divergence(recorder)}") from None
    except (Exception, Stopped) as error:
        was_bad_from_the_start = isinstance(error, InputError) and state.progress.step == 0
        if was_bad_from_the_start or not state.can_roll_back or state.optimizer.parallel.is_broken:
            raise
        _free_activations(error)
        if not isinstance(error, PeerError):
            with suppress(RuntimeError):  # a process that was killed cannot be told
                processes.announce_failure(str(error))
        outcome = _save(state, recorder)
        if isinstance(error, InputError | RunError | Stopped):
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(f"{error}. {outcome}") from error
        log.warning("%s", outcome)
        raise


def _free_activations(error: BaseException | None) -> None:
    """The failed calls' frames hold them, and memory may be what ran out."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _save(state: TrainingState, recorder: Recorder) -> str:
    state.roll_back()
    try:
        return f"Saved {recorder.save(state)}; continue with --resume"
    except DivergedError as error:
        return f"Nothing was saved, because {error}. {_advice_after_divergence(recorder)}"
    except Exception as error:  # the first failure is the one to report
        return f"Saving failed too ({error}); earlier checkpoints are intact"


def _advice_after_divergence(recorder: Recorder) -> str:
    remedy = "a lower train.lr, or train.precision bf16 or fp32"
    healthy = recorder.set_aside_unproven()
    if healthy is None:
        return f"It was not exported; start again with {remedy}"
    advice = f"It was not exported; --resume continues from {healthy}, for example with {remedy}"
    earlier = [path for path in map(recorder.checkpoints.path, recorder.checkpoints.steps()) if path < healthy]
    if earlier:
        advice += f". To go further back, set load.path to {earlier[-1]} and load.resume to true"
    return advice
