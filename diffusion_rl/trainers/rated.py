"""The critic with a person as its reward, whose scores come late and may never come.

Pictures are drawn ahead of the person, and each sent round pays for one round of updates. The saved ratings are the
only record of what was asked, so a resumed run, a new run and a replaced one all start from the same files.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import redaction
from diffusion_rl.config.rewards import RatingsConfig
from diffusion_rl.errors import InputError, RewardError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.io.images import encode, to_pil
from diffusion_rl.io.messages import show_link
from diffusion_rl.io.pictures import decode_image
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.redaction import redact
from diffusion_rl.rewards.ratings.board import Board, Phase
from diffusion_rl.rewards.ratings.server import RatingServer
from diffusion_rl.rewards.ratings.store import FOLDER, RatingStore, SavedRound, open_ratings
from diffusion_rl.trainers.critic import CriticTrainer

log = redaction.logger(__name__)

_OPEN_ROUNDS = 2  # the one that the person looks at, and the next
_SECONDS_BETWEEN_POLLS = 1
_SECONDS_TO_SHOW_THE_END = 2


class _News(NamedTuple):
    """What the first process knows of the page."""

    open_rounds: int
    wants_to_finish: bool


class RatedTrainer(CriticTrainer):
    """The first process has the board and the server, and tells the others what it learns from them."""

    board: Board | None = None
    server: RatingServer | None = None

    def prepare(self) -> None:
        super().prepare()
        if self.model.edits:
            raise InputError("ratings does not apply to editing, because the page shows no source pictures")
        (self.ratings,) = (reward for reward in self.settings.rewards if isinstance(reward, RatingsConfig))
        self.folder = Path(self.config.output_dir, FOLDER)
        self.absorbed: list[int] = []
        """The numbers of the saved rounds that are in the pool."""
        self.last_update: int | None = None
        self.step = 0

    def begin(self) -> None:
        if not self.processes.is_main:
            return
        store = RatingStore(self.folder)
        if self.ratings.source and (Path(self.ratings.source).exists() or not store.rounds):
            store.copy_in(open_ratings(self.ratings.source))
        if store.rounds:
            log.info("going on from the %d ratings in %s", sum(len(own.ratings) for own in store.rounds), self.folder)
        self.board = Board(store, self.folder.with_name("samples"), self.settings.first_scores)
        if not self.ratings.serves_a_page:
            self.board.finish()
            return
        self.server = RatingServer(self.board, Path(self.config.output_dir).resolve().name, self.ratings.port)
        show_link("Rate the pictures here", self.server.address)

    def gather_scores(self, round_number: int) -> bool:
        """Draw one round if the page has room, and go on as soon as the ratings pay for this round of updates."""
        has_said_so = False
        while True:
            news = self._news()
            self._absorb_ratings()
            paid_rounds = self.scores_asked // self.settings.samples_per_epoch if self.unit or self.pool.spread else 0
            if news.wants_to_finish:
                return self._winds_down(round_number, paid_rounds)
            has_room = news.open_rounds < _OPEN_ROUNDS
            if has_room:
                self._draw_round()
            if round_number < paid_rounds and self.scores_asked >= self.settings.first_scores:
                self._set_phase("training")
                return True
            if not has_room:
                if not has_said_so:
                    log.info("waiting for you to send a round; %d pictures have been rated so far", self.scores_asked)
                has_said_so = True
                self._wait()

    def _news(self) -> _News:
        own = None
        if self.board:
            self.board.changed.clear()
            own = _News(len(self.board.open_rounds), self.board.wants_to_finish)
        fields: Any = self.processes.from_main(own)
        return _News(*fields)

    def _wait(self) -> None:
        self._set_phase("waiting")
        if self.board:
            self.board.changed.wait(_SECONDS_BETWEEN_POLLS)

    def _set_phase(self, phase: Phase) -> None:
        if self.board:
            self.board.phase = phase

    def _winds_down(self, round_number: int, paid_rounds: int) -> bool:
        """Take the rounds that are paid for, and one more in which the learning rate falls."""
        if not paid_rounds:
            raise RewardError("there is nothing to learn from: like some pictures of a prompt, and not all of them")
        updates = self.settings.updates_per_epoch
        self.last_update = self.last_update or (max(paid_rounds, round_number) + 1) * updates
        if round_number * updates >= self.last_update:
            return False
        prompts = self.rollout_prompts(self.rollouts)  # nobody rates these, but the updates need fresh pictures
        for rows in self._waves(len(prompts)):
            self._draw_wave(self.rollouts, rows, prompts)
        self.rollouts += 1
        return True

    def lr_factor(self) -> float:
        if self.last_update is None:
            return self.caution
        return self.caution * min(1, (self.last_update - self.step) / (2 * self.settings.updates_per_epoch))

    def end_update(self, step: int) -> None:
        super().end_update(step)
        self.step = step

    def _draw_round(self) -> None:
        self._set_phase("drawing")
        shown = self.board.open_round(self.rollout_prompts) if self.board else None
        number = self.processes.from_main(shown.number if shown else 0)
        prompts = self.rollout_prompts(number)
        for rows in self._waves(len(prompts)):
            latents = self._draw_wave(number, rows, prompts)
            if shown:
                with torch.no_grad():
                    images = [self.model.decode(part.to(self.model.device)) for part in latents[:, -1].split(1)]
                shown.pictures += [encode(image, "PNG") for image in to_pil(torch.cat(images))]
        self.rollouts = max(self.rollouts, number + 1)

    def _waves(self, size: int) -> list[Sequence[int]]:
        return list(chunks(range(size), self.config.sample.batch_size * self.processes.count))

    def _draw_wave(self, rollout: int, rows: Sequence[int], prompts: list[str]) -> Tensor:
        own_rows = self.processes.shard(rows)
        latents = self.processes.gather(self.draw(rollout, own_rows, prompts) if own_rows else torch.empty(0))
        self.pool = self.pool.with_latents(latents, [prompts[row] for row in rows])
        return latents

    def _absorb_ratings(self) -> None:
        fresh = [saved for saved in self.board.store.rounds if saved.number not in self.absorbed] if self.board else []
        for index in range(self.processes.from_main(len(fresh))):
            number, latents, scores, prompts = self.processes.from_main(self._encoded(fresh[index]) if fresh else ())
            if prompts:
                self.add_scores(latents, scores, prompts)
            self.absorbed = [*self.absorbed, number]

    @torch.no_grad()
    def _encoded(self, saved: SavedRound) -> tuple[Any, ...]:
        """A round's number, latents, scores and prompts. Any other rewards score its pictures now."""
        if not saved.ratings:
            return saved.number, None, None, []
        height, width = self.model.default_size
        files = [saved.folder / rating.file for rating in saved.ratings]
        pictures = [ImageOps.fit(decode_image(file, str(file)), (width, height)) for file in files]
        images = torch.stack([pil_to_tensor(picture) for picture in pictures]) / 255
        prompts = [self.prompts.with_key(rating.prompt) for rating in saved.ratings]
        with self.rewards.scoring(Processes()) as scoring:
            scoring.submit(images, prompts)
            scores = scoring.gather() @ self.rewards.weights
        scores += self.ratings.weight * torch.tensor([rating.liked for rating in saved.ratings])
        latents = torch.cat([self.model.encode(image).mean.cpu() for image in images.split(1)])
        return saved.number, latents, scores, prompts

    def refit(self) -> dict[str, float]:
        metrics = super().refit()
        if self.board and math.isfinite(metrics["critic/agreement"]):
            self.board.agreement = metrics["critic/agreement"]
        return metrics

    def close(self, error: BaseException | None) -> None:
        if not (self.board and self.server):
            return
        export = Path(self.config.output_dir, "export")
        self.board.message = redact(str(error)) if error else f"The export is in {export}"
        self.board.phase = "failed" if error else "finished"
        self.board.has_shown_the_end.wait(_SECONDS_TO_SHOW_THE_END)
        self.server.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"absorbed": self.absorbed, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.absorbed, self.step = state["absorbed"], state["step"]
        if self.unit:
            self.refit()
