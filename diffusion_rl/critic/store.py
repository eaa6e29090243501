"""Scored pictures on disk, in rounds. docs/runs.md describes the format. Nothing here imports torch."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, hash_texts, sha256

FORMAT_VERSION = 2
RATINGS = "ratings"
"""The folder of what a person gave on the page. It is in no ledger, so no run ever deletes it."""
SCORED = "scored"
"""The folder of what a run drew, or took from elsewhere."""
_INDEX = "round.json"

Source = Literal["clicks", "reward", "table", "examples", "model"]
"""Who gave the scores. The `model` draws pictures that nobody scores."""
Writing = Callable[[Path], AbstractContextManager[Path]]
"""Gives a hidden path, whose file or folder then takes the place of the named one."""


class Rating(BaseModel):
    file: str = Field(default="0.png", pattern=r"^\d+\.png$")
    prompt: str | None = None
    """None for a picture of which no prompt is known."""
    liked: bool | None = None
    score: FiniteFloat | None = None

    @property
    def value(self) -> float | None:
        return self.score if self.liked is None else float(self.liked)


class Index(BaseModel):
    ratings: list[Rating]
    """A round that was skipped has none."""
    source: Source = "clicks"
    strength: float = 0.0
    """That of the guide under which the pictures were drawn."""
    draw: int | None = None
    """The number from which their seeds were derived. Default: the round's own."""
    origin: str | None = None
    """A hash of the user's files, if its pictures were made from some."""
    scorer: str | None = None
    """A hash of the rewards' settings, if rewards gave its scores."""
    copies: int = 0
    """How many times the round has been taken into another run. Scores of different runs are not compared."""


@dataclass(frozen=True)
class Round:
    number: int
    folder: Path
    index: Index

    @property
    def ratings(self) -> list[Rating]:
        return self.index.ratings

    @property
    def draw(self) -> int:
        return self.number if self.index.draw is None else self.index.draw

    @cached_property
    def digests(self) -> list[str]:
        return [sha256(self.folder / rating.file) for rating in self.ratings]

    @property
    def identity(self) -> str:
        """Its pictures, their prompts and their scores."""
        rows = zip(self.digests, self.ratings, strict=True)
        return self.index.origin or hash_texts(f"{digest} {rating.value} {rating.prompt}" for digest, rating in rows)

    def pictures(self) -> list[bytes]:
        return [(self.folder / rating.file).read_bytes() for rating in self.ratings]


class Store:
    """A folder with one subfolder for each round."""

    def __init__(self, folder: Path, writing: Writing = atomic) -> None:
        self.folder = folder
        self.writing = writing
        names = [(re.fullmatch(r"round-(\d+)", path.name), path) for path in folder.glob("round-*")]
        numbered = sorted((int(match[1]), path) for match, path in names if match)
        self.rounds = [Round(number, path, _read(path)) for number, path in numbered]

    def add(self, index: Index, pictures: Sequence[bytes]) -> Round:
        """The round is on the disk, whole, when this returns. `pictures` are PNG files."""
        number = max((saved.number for saved in self.rounds), default=-1) + 1
        ratings = [rating.model_copy(update={"file": f"{row:02}.png"}) for row, rating in enumerate(index.ratings)]
        saved = Round(number, self.folder / f"round-{number:04}", index.model_copy(update={"ratings": ratings}))
        if saved.folder.exists():
            raise FileExistsError(f"{saved.folder} holds other ratings")
        with self.writing(saved.folder) as partial:
            partial.mkdir()
            for rating, picture in zip(ratings, pictures, strict=True):
                (partial / rating.file).write_bytes(picture)
            _write(saved.index, partial / _INDEX)
        self.rounds = [*self.rounds, saved]
        return saved

    def change(self, number: int, row: int, liked: bool | None) -> None:
        """Give one picture another rating. Raises LookupError if there is no such picture."""
        saved = {own.number: own for own in self.rounds}[number]
        ratings = list(saved.ratings)
        ratings[row] = ratings[row].model_copy(update={"liked": liked})
        changed = Round(number, saved.folder, saved.index.model_copy(update={"ratings": ratings}))
        with self.writing(saved.folder / _INDEX) as partial:
            _write(changed.index, partial)
        self.rounds = [changed if own is saved else own for own in self.rounds]


def rounds_of(run: Path) -> list[Round]:
    """All that a run has stored. The path may also be a folder of rounds."""
    return [saved for folder in (run / SCORED, run / RATINGS, run) for saved in Store(folder).rounds]


def next_draw(rounds: Sequence[Round]) -> int:
    """A number from which none of these rounds' pictures was drawn."""
    return 1 + max((saved.draw for saved in rounds if saved.index.origin is None), default=-1)


def _write(index: Index, path: Path) -> None:
    """A round of clicks has nothing that a reader of format 1 would misread."""
    version = 1 if index.source == "clicks" else FORMAT_VERSION
    path.write_text(json.dumps({"format_version": version, **index.model_dump(exclude_none=True)}, indent=1))


def _read(folder: Path) -> Index:
    try:
        content = json.loads((folder / _INDEX).read_bytes())
        version = content["format_version"]
        index = Index.model_validate(content) if version <= FORMAT_VERSION else None
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{folder / _INDEX} is missing or damaged; mend it, or move its folder away") from None
    if index is None:
        raise InputError(f"{folder} has ratings format {version}; upgrade diffusion_rl to read it")
    for rating in index.ratings:
        if not (folder / rating.file).is_file():
            raise InputError(f"{folder / rating.file} is missing; put it back, or move its folder away")
    return index
