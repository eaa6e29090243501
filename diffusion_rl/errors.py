"""The failures that reach the user as a message with no traceback. Their messages hold no secret."""

from diffusion_rl.redaction import redact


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
