"""Scored pictures from outside a run: folders of examples, a table, or an earlier run."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl import limits, redaction
from diffusion_rl.config.trainers import CriticConfig
from diffusion_rl.critic.store import Index, Rating, Round, Source, rounds_of
from diffusion_rl.data import tables
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import permutation
from diffusion_rl.io.files import hash_texts, sha256
from diffusion_rl.io.images import Size, comparable, decode_image, encode, example_files, fitted
from diffusion_rl.io.text import clean_line

log = redaction.logger(__name__)

_PROMPT_COLUMNS = ("prompt", "text", "caption")
_STARS, _NO_STARS = "★⭐*", "☆\N{VARIATION SELECTOR-16} "


class Import(NamedTuple):
    """A round that is to be copied into the run."""

    name: str
    """What it comes from, as a sentence names it."""
    round: Index
    identity: str
    pictures: Callable[[], list[bytes]]


def imports_of(settings: CriticConfig, output_dir: Path, size: Size) -> list[Import]:
    """All that the settings name. Every file is checked."""
    found = []
    for key, folder, is_liked in (("liked", settings.liked, True), ("disliked", settings.disliked, False)):
        if folder:
            files = example_files(f"trainer.{key}", folder)
            found.append(_files(f"trainer.{key}", "examples", [(file, Rating(liked=is_liked)) for file in files], size))
    if settings.scores and Path(settings.scores).resolve() == output_dir.resolve():
        raise InputError("trainer.scores names this run's own folder; give the new run another output_dir")
    if settings.scores and Path(settings.scores).is_dir():
        found += _earlier_run("trainer.scores", Path(settings.scores))
    elif settings.scores:
        found.append(_files("trainer.scores", "table", read_scores(Path(settings.scores)), size))

    earlier = Path(settings.ratings.source) if settings.ratings and settings.ratings.source else None
    if earlier and earlier.resolve() != output_dir.resolve() and earlier.exists():
        found += _earlier_run("the ratings' source", earlier)
    return found


def _earlier_run(name: str, run: Path) -> list[Import]:
    rounds = rounds_of(run)
    if not any(saved.ratings for saved in rounds):
        raise InputError(f"{name}: {run} holds no ratings or scored pictures")
    return [Import(name, _copied_index(saved), saved.identity, saved.pictures) for saved in rounds]


def _copied_index(saved: Round) -> Index:
    return saved.index.model_copy(update={"draw": saved.draw, "copies": saved.index.copies + 1})


def _files(name: str, source: Source, rows: Sequence[tuple[Path, Rating]], size: Size) -> Import:
    if len(rows) > limits.SCORED_PICTURES:
        log.info("%s: %d of its %d pictures are used, chosen at random", name, limits.SCORED_PICTURES, len(rows))
        rows = [rows[place] for place in sorted(permutation(len(rows), "imports")[: limits.SCORED_PICTURES])]
    for file, _ in rows:
        decode_image(file, str(file))
    identity = hash_texts(f"{sha256(file)} {rating.value} {rating.prompt}" for file, rating in rows)
    index = Index(ratings=[rating for _, rating in rows], source=source, draw=0, origin=identity)
    return Import(name, index, identity, partial(_as_png, [file for file, _ in rows], size))


def _as_png(files: list[Path], size: Size) -> list[bytes]:
    return [encode(fitted(decode_image(file, str(file)), *size), "PNG") for file in files]


def read_scores(table: Path) -> list[tuple[Path, Rating]]:
    """Each row's picture, which lies beside the table, and its score. A row whose score is empty is left out."""
    if not (table.is_file() and table.suffix.lower() in tables.SUFFIXES):
        raise InputError(f"{table} is neither a run's folder nor a table ({', '.join(tables.SUFFIXES)})")
    rows = tables.object_rows(table, ["file_name"])
    columns = list(dict.fromkeys(name for row in rows for name in row.cells))
    file_column, score_column = (tables.find_column(columns, [name]) for name in ("file_name", "score"))
    if not (file_column and score_column):
        raise InputError(f"{table}: needs the columns file_name and score, and has {', '.join(columns) or 'no rows'}")
    prompt_column = tables.find_column(columns, _PROMPT_COLUMNS)

    scored = []
    for where, cells in rows:
        score = _score(cells.get(score_column), where)
        if score is None:
            continue
        file = _picture_beside(table, str(cells.get(file_column) or ""), where)
        prompt = clean_line(str(cells.get(prompt_column) or ""), where)
        scored.append((file, Rating(prompt=prompt or None, score=score)))
    if len({rating.score for _, rating in scored}) < 2:
        raise InputError(f"{table}: no two of its scores differ, so there is nothing to learn from it")
    if len(scored) < len(rows):
        log.info("%s: %d rows have no score, and are left out", table, len(rows) - len(scored))
    return scored


def _picture_beside(table: Path, name: str, where: str) -> Path:
    for file in (table.parent / name.strip(), table.parent / comparable(name)):
        if file.is_file():
            return file
    raise InputError(f'{where}: there is no picture "{name:.200}" in {table.parent}')


def _score(cell: Any, where: str) -> float | None:
    text = "" if cell is None else str(cell).strip()
    if not text:
        return None
    if not text.strip(_STARS + _NO_STARS):
        return float(sum(map(text.count, _STARS)))
    try:
        score = float(cell)
    except (TypeError, ValueError):
        score = math.nan
    if not math.isfinite(score):
        raise InputError(f'{where}: the score "{text:.40}" is neither a number, such as 4 or 3.5, nor stars')
    return score
