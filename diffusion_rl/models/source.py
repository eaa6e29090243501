"""Where a diffusion checkpoint's parts come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository, loading

log = redaction.logger(__name__)

INDEX = "model_index.json"
_HALF_PRECISION = ("fp16", "bf16")


@dataclass(frozen=True)
class Source(Repository):
    """A diffusers pipeline in a folder or on the hub. Families ask it for their parts by name."""

    variant: str | None = None
    replacement_vae: "Source | None" = None

    def index(self) -> dict[str, Any]:
        """The pipeline's class, components and settings."""
        return self.json(INDEX)

    def listed(self, component: str) -> str | None:
        """The name of the component's class."""
        _, kind = self.index().get(component, [None, None])
        return kind

    def has(self, component: str) -> bool:
        return self.listed(component) is not None

    def scheduler(self) -> dict[str, Any]:
        return self.json("scheduler/scheduler_config.json", "scheduler_config.json")

    def component(self, kind: Any, name: str, **options: Any) -> Any:
        """The network that the pipeline has under `name`, which must be a `kind`."""
        if name == "vae" and self.replacement_vae:
            return self.replacement_vae.only_vae(kind)
        listed = self.listed(name)
        if listed and listed != kind.__name__:
            raise InputError(f"the {name} of {self.name} is a {listed}, which is not supported")
        return self.load(kind, name, **options)

    def denoiser(self, kind: Any, name: str) -> Any:
        """It keeps the dtype of its files, which are then mapped into memory and shared by all processes."""
        return self.component(kind, name, dtype=_common_dtype(self.matrix_dtypes(kind, name)))

    def matrix_dtypes(self, kind: Any, subfolder: str) -> set[str]:
        """safetensors' names for the types of a network's matrices."""
        names = _weight_files(kind, self._variant_of(kind, subfolder, quiet=True))
        found = self.find(*(Path(subfolder, name).as_posix() for name in names))
        files = [found.local_path]
        if found.name.endswith(".json"):
            shards = set(self.json(found.name)["weight_map"].values())
            files = [self.find(Path(subfolder, shard).as_posix()).local_path for shard in sorted(shards)]
        return {dtype for file in files for dtype in matrix_dtypes(file).values()}

    def only_vae(self, kind: Any) -> Any:
        """The VAE of a repository that is one, or that has one."""
        config = self.find("config.json", "vae/config.json").name
        listed = self.json(config).get("_class_name", kind.__name__)
        if listed != kind.__name__:
            raise InputError(f"model.vae: {self.name} is a {listed}, and this model needs a {kind.__name__}")
        return self.load(kind, config.rpartition("/")[0])

    def load(self, kind: Any, subfolder: str, **options: Any) -> Any:
        return self.network(kind, subfolder, variant=self._variant_of(kind, subfolder), **options)

    def _variant_of(self, kind: Any, subfolder: str, quiet: bool = False) -> str | None:
        """As in stock pipelines, a part that lacks the variant is read from its plain files."""
        variants = [self.variant, None] if self.variant else [None, *_HALF_PRECISION]
        for variant in variants:
            files = (Path(subfolder, name).as_posix() for name in _weight_files(kind, variant))
            if not any(map(self.local_path, files)):
                continue
            if self.variant and not variant and subfolder in ("", "unet", "transformer"):
                raise InputError(f'model.variant: {self.name} has no "{self.variant}" weights')
            if variant != self.variant and not quiet:
                log.info("%s: the %s is read from its %s files", self.name, subfolder or "model", variant or "plain")
            return variant
        return self.variant


def matrix_dtypes(file: Path) -> dict[str, str]:
    if file.suffix != ".safetensors":
        return {"": "F32"}
    with loading(str(file)), safe_open(file, "pt") as opened:
        slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        return {key: part.get_dtype() for key, part in slices.items() if len(part.get_shape()) > 1}


def _common_dtype(names: set[str]) -> torch.dtype:
    """The smallest dtype to compute in that holds all of these exactly."""
    wide = {name for name in names if name in ("F64", "F32", "F16", "BF16")}
    if wide == {"F16"}:
        return torch.float16
    return torch.bfloat16 if wide <= {"BF16"} else torch.float32


def _weight_files(kind: Any, variant: str | None) -> list[str]:
    """The names that the libraries give to a network's weights, or to the index of their shards."""
    infix = f".{variant}" if variant else ""
    stems = {"safetensors": "model", "bin": "pytorch_model"}
    if kind.__module__.startswith("diffusers"):
        stems = dict.fromkeys(stems, "diffusion_pytorch_model")
    forms = ("{stem}{infix}.{suffix}", "{stem}.{suffix}.index{infix}.json", "{stem}.{suffix}{infix}.index.json")
    return [form.format(stem=stem, infix=infix, suffix=suffix) for suffix, stem in stems.items() for form in forms]
