"""Which settings may differ when a run is resumed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from diffusion_rl.config.root import as_json
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError

# No saved state depends on these.
_FREE = re.compile(
    r"""output_dir | load.* | tracker.* | evaluate(?!\.(samples | prompts)).*
    | unet\.(gradient_checkpointing | lora\.kohya_export)
    | sample\.(batch_size | previews | preview_prompts.*)
    | data\.(workers | cache_dir | max_broken)
    | train\.(?!batch_size$ | ema$ | optimizer).*
    | trainer\.(kl_weight | clip_range | advantage_clip)
    | trainer\.rewards\.\d+\.(offload | head | captioner\.(url | timeout | retries | api_key_env))""",
    re.VERBOSE,
)


def _differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from _differences(old.get(name), new.get(name), f"{path}.{name}".lstrip("."))
    elif old != new:
        yield path, old, new


def check_resumable(saved: Sections, current: Sections, source: str) -> None:
    """Raise InputError naming each setting whose change would invalidate the saved state."""
    changed = [
        f"  {path} was {json.dumps(old)[:80]}, and is now {json.dumps(new)[:80]}"
        for path, old, new in _differences(as_json(saved), as_json(current))
        if not _FREE.fullmatch(path)
    ]
    if changed:
        advice = "Restore these, or start a new run from its weights: `load.path` without `load.resume`."
        raise InputError("\n".join([f"cannot resume {source} with changed settings:", *changed, advice]))
