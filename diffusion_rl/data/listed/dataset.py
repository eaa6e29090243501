"""Data whose examples can all be listed: folders, pairs and drawn shapes. The first process lists them."""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from diffusion_rl.config.data import ImagesConfig
from diffusion_rl.data.examples import BrokenSamples, Example, ExampleLoader, ImageData, Position, first_filled, split
from diffusion_rl.data.images import Buckets, Geometry
from diffusion_rl.data.tables import GROUPS_SHUFFLED_TOGETHER, Cell, forget_cells, local_copy
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import permutation
from diffusion_rl.io.files import hash_texts
from diffusion_rl.io.images import Size
from diffusion_rl.parallel.processes import Processes


class ListedData(ImageData):
    """Epochs follow one another with no short batch between them, so the step alone gives the position."""

    def __init__(
        self, examples: list[Example], config: ImagesConfig, buckets: Buckets, seed: int, processes: Processes
    ) -> None:
        self.config = config
        self.buckets = buckets
        self.seed = seed
        self.processes = processes
        self.has_sources = examples[0].source_content is not None
        self.parts = split(examples, _content_key, config.splits, seed, "images")
        captioned = [example for example in self.parts["train"] if example.caption is not None]
        self.captions = [
            caption for example in captioned for caption in example.alternatives or [example.caption or ""]
        ]
        self.epoch = [repeat for example in self.parts["train"] for repeat in [self._sized(example)] * example.repeats]
        self.broken = BrokenSamples("data", config.max_broken)
        self._broken_names: set[str] = set()
        self._latest_order: dict[tuple[int, int], list[int]] = {}

    def _sized(self, example: Example) -> Example:
        """With its bucket, where that is known without decoding it, so that a cached picture is never decoded."""
        if example.geometry is None and self.config.buckets:
            return example
        original = Size(*example.geometry[:2]) if example.geometry else self.buckets.sizes[0]
        return replace(example, size=self.buckets.nearest(original))

    @property
    def epoch_samples(self) -> int:
        return len(self.epoch)

    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        loader = ExampleLoader(self.config.preprocessing, self.buckets, (self.seed,), self.config.crop_sources)
        own_rows = self.processes.shard(range(batch_size))
        record = partial(self._record, batch_size, loader)
        records = (record(update * batch_size + row) for update in count(step) for row in own_rows)
        examples = loader.stream(records, self.config.workers, skip)
        while True:
            yield [self._replace_if_broken(example, loader, record) for example in islice(examples, len(own_rows))]

    def read(self, *splits: str, buckets: Buckets | None = None) -> Iterator[Example]:
        part = first_filled(self.parts, splits)
        shuffled = (part[index] for index in _shuffled_order(part, self.seed, "held out"))
        errors = []
        loader = ExampleLoader(self.config.preprocessing, buckets or self.buckets, None, self.config.crop_sources)
        for example in loader.stream(shuffled):
            if example.error:
                errors.append(example.error)
            else:
                yield example
        if part and len(errors) == len(part):
            raise InputError(f"data: none of {len(part)} images is usable; the first was {errors[0]}")

    def fingerprints(self) -> dict[str, str]:
        examples = [example for part in self.parts.values() for example in part]
        is_table_of_pairs = examples[0].digest is None
        return {
            "the pairs" if is_table_of_pairs else "the pictures": hash_texts(
                _content_key(example) for example in examples
            ),
            "the captions": hash_texts(
                "\n".join(example.alternatives) or example.caption or "" for example in examples
            ),
        }

    def _record(self, batch_size: int, loader: ExampleLoader, number: int) -> Example:
        """Return the undecoded example that has this number, counted over all epochs and processes."""
        epoch, offset = divmod(number, self.epoch_samples)
        index = self._order(epoch, batch_size)[offset] if self.config.shuffle else offset
        example = replace(self.epoch[index], position=Position(epoch, offset))
        if loader.is_random:  # the file no longer determines the pixels, so they cannot be cached
            return replace(example, digest=None)
        return example

    def _order(self, epoch: int, batch_size: int) -> list[int]:
        if (epoch, batch_size) not in self._latest_order:
            order = _shuffled_order(self.epoch, self.seed, "order", epoch)
            if self.config.buckets:
                lead = -epoch * self.epoch_samples % batch_size
                order = _in_whole_batches(order, [example.size for example in self.epoch], batch_size, lead)
            self._latest_order = {(epoch, batch_size): order}
        return self._latest_order[epoch, batch_size]

    def _replace_if_broken(self, example: Example, loader: ExampleLoader, record: Callable[[int], Example]) -> Example:
        """Use the next example in place of a file that broke after the scan, so that no later position shifts."""
        number = example.position.block * self.epoch_samples + example.position.offset
        for later in range(number + 1, number + 1 + self.epoch_samples):
            if not example.error:
                return example
            if example.name not in self._broken_names:
                self._broken_names.add(example.name)
                self.broken.add(example.error, self.epoch_samples)
            example = loader.decode(record(later))
        raise InputError(f"no usable image is left; the last was {example.error}")


def _content_key(example: Example) -> str:
    """Tables of pairs are too large to hash, so a row's place in its file stands for its picture."""
    own = example.content.identity if example.digest is None and isinstance(example.content, Cell) else example.digest
    return f"{own}{_content_key(example.rejected) if example.rejected else ''}"


def _shuffled_order(examples: list[Example], *key: int | str) -> list[int]:
    """Examples that are stored in blocks are mixed within a few blocks at a time, so that each is read once."""
    if not examples or examples[0].block is None:
        return permutation(len(examples), *key)
    by_block: dict[Hashable, list[int]] = {}
    for index, example in enumerate(examples):
        by_block.setdefault(example.block, []).append(index)
    blocks = list(by_block.values())
    order = []
    for number, together in enumerate(chunks(permutation(len(blocks), *key), GROUPS_SHUFFLED_TOGETHER)):
        indices = [index for block in together for index in blocks[block]]
        order += [indices[place] for place in permutation(len(indices), *key, number)]
    return order


def _in_whole_batches(order: list[int], sizes: list[Size | None], batch_size: int, lead: int) -> list[int]:
    """`order`, rearranged so that as many batches as possible have pictures of one size.

    What is left of each bucket comes last, in mixed batches. The last `lead` pictures are moved to the front, where
    they fill up the batch that the previous epoch ended in.
    """
    waiting: dict[Size | None, list[int]] = {}
    arranged = []
    for index in order:
        batch = waiting.setdefault(sizes[index], [])
        batch.append(index)
        if len(batch) == batch_size:
            arranged += waiting.pop(sizes[index])
    arranged += [index for batch in waiting.values() for index in batch]
    cut = max(0, len(arranged) - lead)
    return arranged[cut:] + arranged[:cut]


def indexed_once(location: str, index: Callable[[], list[Example]], processes: Processes) -> list[Example]:
    if processes.count == 1:
        return index()
    local_copy(location)  # every machine needs its own download
    forget_cells()
    return list(map(_from_json, processes.done_by_main(lambda: list(map(_as_json, index())))))


def _as_json(example: Example) -> dict[str, Any]:
    content = example.content
    plain = ("name", "caption", "digest", "repeats", "alternatives", "geometry")
    return {name: getattr(example, name) for name in plain} | {
        "file": str(content.path if isinstance(content, Cell) else content),
        "cell": [content.row_group, content.row, content.column] if isinstance(content, Cell) else None,
        "has_block": example.block is not None,
        "mask": example.mask_content and str(example.mask_content),
        "source": example.source_content and str(example.source_content),
        "rejected": example.rejected and _as_json(example.rejected),
    }


def _from_json(fields: dict[str, Any]) -> Example:
    file = Path(fields["file"])
    cell = Cell(file, *fields["cell"]) if fields["cell"] else None
    return Example(
        fields["name"],
        cell or file,
        fields["caption"],
        digest=fields["digest"],
        repeats=fields["repeats"],
        alternatives=tuple(fields["alternatives"]),
        geometry=fields["geometry"] and Geometry(*fields["geometry"]),
        block=(file, cell.row_group) if cell and fields["has_block"] else None,
        mask_content=fields["mask"] and Path(fields["mask"]),
        source_content=fields["source"] and Path(fields["source"]),
        rejected=fields["rejected"] and _from_json(fields["rejected"]),
    )
