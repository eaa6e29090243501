"""Small data sets, and reading them."""

import json
from pathlib import Path

import pyarrow
from PIL import Image

from diffusion_rl.config.data import FolderConfig, PromptsConfig, WebDatasetConfig
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.listed.folder import scan_folder
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.data.shards.dataset import StreamedData
from diffusion_rl.io.images import Size
from diffusion_rl.parallel.processes import Processes
from tests.support.helpers import picture, saved, write_pictures

WIDTHS_AND_HEIGHTS = [(64, 16)] * 9 + [(20, 80)] * 5 + [(40, 40)] * 3


BUCKETS = {"data": {"path": "mixed", "buckets": True}}


def write_mixed():
    for index, size in enumerate(WIDTHS_AND_HEIGHTS):
        write_pictures("mixed", 1, index, size)


PNG = saved(picture(0))


def captions(**options):
    return {Path(x.name).name: x.caption for x in scan_folder(FolderConfig(type="folder", path="own", **options), True)}


def stream(section, rank=0, count=1, dimension=None, **options):
    return StreamedData(
        WebDatasetConfig(**section | options),
        Buckets.only(Size(16, 16)),
        0,
        Processes(rank, count),
        "required",
        dimension,
    )


def take(data, count):
    return [x.caption for x in next(data.batches(0, count))]


def grey(level):
    return saved(Image.new("RGB", (16, 16), (level,) * 3))


def write_table(path, labels, **changes):
    """Row n has the caption n, and the grey levels n and 100 + n."""
    rows = range(len(labels))
    columns = {"caption": [str(n) for n in rows], "label_0": labels}
    columns |= {"jpg_0": [grey(n) for n in rows], "jpg_1": [grey(100 + n) for n in rows]}
    table = pyarrow.table({name: values for name, values in (columns | changes).items() if values})
    Path(path).parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(table, path, row_group_size=3)


def read(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return load_prompts(PromptsConfig(type="prompts", source=name))


def prompts_from(rows):
    return read("prompts.jsonl", "".join(f"{json.dumps(row)}\n\n" for row in rows))
