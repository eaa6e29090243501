"""The two failures that reach the user as a message with no traceback."""


class InputError(ValueError):
    """A bad config, file or argument. The command exits with code 2."""


class RunError(RuntimeError):
    """A run that started and could not finish. The command exits with code 1."""


class RewardError(RunError):
    """A reward gave no usable scores. The training state is intact and can be saved."""
