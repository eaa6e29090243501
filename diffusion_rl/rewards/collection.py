"""A list of rewards, checked and scored together."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.errors import InputError, RewardError
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.alignment import alignment_reward
from diffusion_rl.rewards.base import CustomReward, Reward
from diffusion_rl.rewards.classifier import Classifier
from diffusion_rl.rewards.clip import Aesthetic, ClipScore
from diffusion_rl.rewards.jpeg import JpegSize

_BUILT_IN: dict[str, Callable[[Any], Reward]] = {
    "jpeg_compressibility": JpegSize,
    "jpeg_incompressibility": JpegSize,
    "aesthetic": Aesthetic,
    "clip_score": ClipScore,
    "classifier": Classifier,
    "caption_bertscore": alignment_reward,
}
_BATCHES_AHEAD = 4


class Rewards:
    def __init__(self, configs: Sequence[RewardConfig], device: torch.device) -> None:
        self.configs, self.device = configs, device
        self.names = [config.label for config in configs]
        self.weights = torch.tensor([config.weight for config in configs], dtype=torch.float64)
        self.rewards: list[Reward] = []
        # A new thread starts on GPU 0, whichever one its process uses.
        choose_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._pool = ThreadPoolExecutor(1, "reward", choose_gpu)
        for config in configs:
            try:
                self.rewards.append(_BUILT_IN.get(config.type, CustomReward)(config))
            except InputError as error:
                raise InputError(f"reward {config.label}: {error}") from error
            self.rewards[-1].to(device)
        self._move_offloaded(torch.device("cpu"))

    def _move_offloaded(self, device: torch.device) -> None:
        for config, reward in zip(self.configs, self.rewards, strict=True):
            if getattr(config, "offload", False):
                reward.to(device)

    def try_out(self, size: int, prompt: str) -> None:
        """Score one image, so that a reward that cannot work fails before any training."""
        ramp = torch.linspace(0, 1, 3 * size * size).view(1, 3, size, size)
        with self.scoring(Processes()) as scoring:
            scoring.submit(ramp, [prompt])
            scoring.gather()

    @contextmanager
    def scoring(self, processes: Processes) -> Iterator["Scoring"]:
        self._move_offloaded(self.device)
        scoring = Scoring(self, self._pool, processes)
        try:
            yield scoring
        finally:
            scoring.cancel()
            self._move_offloaded(torch.device("cpu"))

    @torch.no_grad()
    def score(self, images: Tensor, prompts: list[str]) -> Tensor:
        """[B, rewards] in float64."""
        columns = images.new_empty(len(images), len(self.names), dtype=torch.float64)
        for index, (name, reward) in enumerate(zip(self.names, self.rewards, strict=True)):
            try:
                scores = torch.as_tensor(reward(images, prompts), dtype=torch.float64).cpu()
            except Exception as error:
                raise RewardError(f"reward {name} failed: {type(error).__name__}: {error}") from error
            if scores.shape not in ((len(images),), (len(images), 1)):
                raise RewardError(f"reward {name} returned the shape {list(scores.shape)} for {len(images)} images")
            if not scores.isfinite().all():
                raise RewardError(f"reward {name} returned NaN or infinity")
            columns[:, index] = scores.flatten()
        return columns


class Scoring:
    """Scores batches in the background while the caller draws the next."""

    def __init__(self, rewards: Rewards, pool: ThreadPoolExecutor, processes: Processes) -> None:
        self.rewards, self.pool, self.processes = rewards, pool, processes
        self.pending: list[Future[Tensor]] = []

    @property
    def failed(self) -> bool:
        return any(future.done() and future.exception() for future in self.pending)

    def submit(self, images: Tensor, prompts: list[str]) -> None:
        if len(self.pending) >= _BATCHES_AHEAD:  # images must not pile up behind a slow reward
            self.pending[-_BATCHES_AHEAD].exception()
        if not self.failed:
            self.pending.append(self.pool.submit(self.rewards.score, images.cpu(), prompts))

    def gather(self) -> Tensor:
        """[N, rewards] from all processes, in rank order. If one failed, all raise, so that they can save together."""
        error = next(filter(None, (future.exception() for future in self.pending)), None)
        for message in self.processes.gather_objects(error and str(error)):
            if message:
                raise RewardError(message) from error
        empty = torch.empty(0, len(self.rewards.names), dtype=torch.float64)
        return self.processes.gather(torch.cat([empty, *(future.result() for future in self.pending)]))

    def cancel(self) -> None:
        for future in self.pending:
            future.cancel()
