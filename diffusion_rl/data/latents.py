"""A cache of the VAE's posteriors."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

from diffusion_rl.data.examples import Example
from diffusion_rl.data.loading import to_inputs, to_masks
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.io.files import atomic
from diffusion_rl.io.images import Size
from diffusion_rl.models.editing import SourcePicture, with_source
from diffusion_rl.models.inputs import Inputs, concatenate
from diffusion_rl.models.model import DiffusionModel

_MEMORY_BYTES = 4 * 2**30
_FORMAT = 3  # part of every key, so that entries with another meaning are not read


class LatentCache:
    """Keyed on the file's content, the VAE and the `settings` that shape its pixels.

    Each image is encoded alone, so that its rounding is the same with a warm and a cold cache.
    """

    def __init__(self, model: DiffusionModel, settings: str, folder: str | None) -> None:
        self.model = model
        self._memory: dict[str, dict[str, Tensor]] = {}
        self._folder = None
        if folder:
            encoder = f"{model.dtype} {model.device.type} {model.codec.fingerprint()}"
            identity = f"{_FORMAT} {settings} {model.default_size} {encoder}"
            if model.edits:
                identity += f" {model.family.pipeline} {model.source_size(model.default_size)}"
            self._folder = Path(folder, hashlib.sha256(identity.encode()).hexdigest()[:16])

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, str) and (digest in self._memory or self._stored(digest) is not None)

    def _stored(self, digest: str) -> dict[str, Tensor] | None:
        if self._folder is None:
            return None
        try:
            entry = load((self._folder / f"{digest}.safetensors").read_bytes())
        except (OSError, SafetensorError):  # a missing or damaged entry is made again
            return None
        if entry.pop("checksum", torch.zeros(0)).tolist() != [_checksum(digest, entry)]:
            return None
        self._remember(digest, entry)
        return entry

    def _remember(self, digest: str, entry: dict[str, Tensor]) -> None:
        if len(self._memory) * sum(tensor.nbytes for tensor in entry.values()) < _MEMORY_BYTES:
            self._memory[digest] = entry

    @torch.no_grad()
    def _entry(self, example: Example) -> dict[str, Tensor]:
        if entry := self._memory.get(example.digest or "") or self._stored(example.digest or ""):
            return entry
        inputs = to_inputs([example])
        assert inputs.images is not None and inputs.geometry is not None and example.digest
        posterior = self.model.encode(inputs.images)
        entry = {"mean": posterior.mean, "std": posterior.std, "geometry": inputs.geometry}
        if (mask := to_masks([example])) is not None:
            entry["mask"] = F.adaptive_avg_pool2d(mask, (posterior.mean.shape[-2], posterior.mean.shape[-1]))
        if example.source:  # some text encoders read its pixels
            entry["source_pixels"] = pil_to_tensor(example.source)
            entry["source"] = self.model.encode_source(SourcePicture.of(example.source))
        entry = {name: tensor.cpu().contiguous() for name, tensor in entry.items()}
        self._remember(example.digest, entry)
        if self._folder:
            with atomic(self._folder / f"{example.digest}.safetensors", durable=False) as partial:
                partial.write_bytes(save(entry | {"checksum": torch.tensor([_checksum(example.digest, entry)])}))
        return entry

    def __call__(self, examples: Sequence[Example]) -> tuple[Inputs, Gaussian, Tensor | None]:
        """The inputs, the posterior, and the masks at the latents' size if there are any."""
        own_entries = [self._entry(example) for example in examples]
        if any("mask" in entry for entry in own_entries):
            own_entries = [{"mask": torch.ones_like(entry["mean"][:, :1])} | entry for entry in own_entries]
        entries = concatenate(own_entries)
        prompts = list(map(with_source, to_inputs(examples).prompts, map(_source_in, own_entries)))
        height, width = (side * self.model.codec.downscale for side in entries["mean"].shape[-2:])
        size = Size(height, width)
        inputs = replace(to_inputs(examples), prompts=prompts, images=None, geometry=entries["geometry"], size=size)
        return inputs, Gaussian(entries["mean"], entries["std"]).to(self.model.device), entries.get("mask")


def _source_in(entry: dict[str, Tensor]) -> SourcePicture | None:
    return SourcePicture.of(to_pil_image(entry["source_pixels"]), entry["source"]) if "source" in entry else None


def _checksum(digest: str, entry: dict[str, Tensor]) -> int:
    return zlib.crc32(digest.encode() + save(entry))
