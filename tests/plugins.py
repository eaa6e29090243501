"""Rewards, and things that are not, which tests name by `tests.plugins:name`."""

import os
import signal
import threading

import torch

from diffusion_rl import reward

seen = []
"""The images and prompts of each call of `recorded`."""


@reward
def brightness(images, prompts, scale=1.0):
    return scale * images.double().mean((1, 2, 3))


@reward
def redness(images, prompts):
    return (images[:, 0] - images[:, 1]).mean((1, 2))


@reward(differentiable=True)
def smooth_redness(images, prompts):
    return redness(images, prompts)


@reward(differentiable=True)
def detached(images, prompts):
    return redness(images, prompts).detach()


@reward
def constant(images, prompts):
    return [0.1] * len(images)


@reward
def recorded(images, prompts):
    seen.append((images, prompts))
    return brightness(images, prompts)


@reward
class Flaky:
    """Fails from call number $FAIL_AT on, in the process of rank $FAIL_RANK."""

    def __init__(self, how="raise"):
        self.how, self.calls = how, 0

    def __call__(self, images, prompts):
        self.calls += 1
        scores = brightness(images, prompts)
        if self.calls < int(os.getenv("FAIL_AT", "999")) or os.getenv("FAIL_RANK") != os.getenv("RANK"):
            return scores
        if self.how == "crash":
            os._exit(3)
        if self.how in ("signal", "hangup"):
            os.kill(os.getpid(), signal.SIGTERM if self.how == "signal" else signal.SIGHUP)
            threading.Event().wait()
        if self.how == "raise":
            raise ConnectionError("down")
        return scores * torch.nan if self.how == "nan" else scores[1:]


def unmarked(*arguments, **options):
    raise AssertionError("this must not be called")


@reward(differentiable=True)
class SmoothFlaky(Flaky):
    pass


@reward
class Travelling:
    def to(self, device):
        self.device = device

    def __call__(self, images, prompts):
        self.saw = images.device
        return torch.zeros(len(images))


@reward(differentiable=True)
class SmoothTravelling(Travelling):
    pass


@reward
class Unbuildable:
    def __init__(self):
        raise KeyError("no weights")


@reward
def talkative(images, prompts, **options):
    """Fails, quoting all that it was given, once $TALK is set."""
    if os.getenv("TALK"):
        raise ConnectionError(f"refused {options} and {os.getenv('JUDGE_TOKEN')}")
    return brightness(images, prompts)


@reward(differentiable=True)
def redder(images, prompts, sources):
    seen.append((sources, prompts))
    return redness(images - sources, prompts)
