"""The first process indexes a data set, and sends the others what it found."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from diffusion_rl.data.columnar import Cell, forget_cells
from diffusion_rl.data.examples import Example
from diffusion_rl.data.hub_sets import local_copy
from diffusion_rl.data.preprocessing import Geometry
from diffusion_rl.errors import InputError
from diffusion_rl.parallel.processes import Processes


def indexed_once(location: str, index: Callable[[], list[Example]], processes: Processes) -> list[Example]:
    if processes.count == 1:
        return index()
    local_copy(location)  # every machine needs its own download
    forget_cells()
    found: dict[str, Any] = {}
    if processes.is_main:
        try:
            found["examples"] = [_as_json(example) for example in index()]
        except InputError as error:
            found["error"] = str(error)
    found = processes.from_main(found)
    if "error" in found:
        raise InputError(found["error"])
    return [_from_json(fields) for fields in found["examples"]]


def _as_json(example: Example) -> dict[str, Any]:
    content = example.content
    plain = ("name", "caption", "digest", "repeats", "alternatives", "geometry")
    return {name: getattr(example, name) for name in plain} | {
        "file": str(content.path if isinstance(content, Cell) else content),
        "cell": [content.row_group, content.row, content.column] if isinstance(content, Cell) else None,
        "has_block": example.block is not None,
        "mask": example.mask_content and str(example.mask_content),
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
        rejected=fields["rejected"] and _from_json(fields["rejected"]),
    )
