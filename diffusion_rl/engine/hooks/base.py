"""The interface between the loop and its hooks."""

from dataclasses import dataclass, field

from diffusion_rl.engine.state import Progress


@dataclass
class Assessment:
    """What the hooks have found out about one step. Each sees what those before it have added."""

    progress: Progress
    scores: dict[str, float] = field(default_factory=dict)
    may_be_best: bool = True
    is_best: bool = False


class Hook:
    """Every process calls every method, in the order of the loop's list of hooks."""

    def start(self, progress: Progress) -> None:
        """Called once, after any checkpoint has been restored."""

    def assess(self, assessment: Assessment) -> None:
        """Called at step 0 and after each update, with the averaged weights and without gradients."""

    def publish(self, assessment: Assessment) -> None:
        """Called once the assessment has been logged, and any checkpoint saved."""

    def finish(self, progress: Progress) -> None:
        """Called after the last checkpoint of a run that reached its end."""
