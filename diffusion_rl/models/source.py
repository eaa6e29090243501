"""Where a diffusion checkpoint's parts come from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository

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

    def has(self, component: str) -> bool:
        library, _ = self.index().get(component, [None, None])
        return library is not None

    def scheduler(self) -> dict[str, Any]:
        return self.json("scheduler/scheduler_config.json", "scheduler_config.json")

    def component(self, kind: Any, name: str, **options: Any) -> Any:
        """The network that the pipeline has under `name`, which must be a `kind`."""
        if name == "vae" and self.replacement_vae:
            return self.replacement_vae.only_vae(kind)
        _, listed = self.index().get(name, [None, None])
        if listed and listed != kind.__name__:
            raise InputError(f"the {name} of {self.name} is a {listed}, which is not supported")
        return self.load(kind, name, **options)

    def only_vae(self, kind: Any) -> Any:
        """The VAE of a repository that is one, or that has one."""
        config = self.find("config.json", "vae/config.json").name
        listed = self.json(config).get("_class_name", kind.__name__)
        if listed != kind.__name__:
            raise InputError(f"model.vae: {self.name} is a {listed}, and this model needs a {kind.__name__}")
        return self.load(kind, config.rpartition("/")[0])

    def load(self, kind: Any, subfolder: str, **options: Any) -> Any:
        return self.network(kind, subfolder, variant=self._variant_of(kind, subfolder), **options)

    def _variant_of(self, kind: Any, subfolder: str) -> str | None:
        """As in stock pipelines, a part that lacks the variant is read from its plain files."""
        variants = [self.variant, None] if self.variant else [None, *_HALF_PRECISION]
        for variant in variants:
            files = (Path(subfolder, name).as_posix() for name in _weight_files(kind, variant))
            if not any(map(self.local_path, files)):
                continue
            if self.variant and not variant and subfolder in ("", "unet", "transformer"):
                raise InputError(f'model.variant: {self.name} has no "{self.variant}" weights')
            if variant != self.variant:
                log.info("%s: the %s is read from its %s files", self.name, subfolder or "model", variant or "plain")
            return variant
        return self.variant


def _weight_files(kind: Any, variant: str | None) -> list[str]:
    """The names that the libraries give to a network's weights, or to the index of their shards."""
    infix = f".{variant}" if variant else ""
    stems = {"safetensors": "model", "bin": "pytorch_model"}
    if kind.__module__.startswith("diffusers"):
        stems = dict.fromkeys(stems, "diffusion_pytorch_model")
    forms = ("{stem}{infix}.{suffix}", "{stem}.{suffix}.index{infix}.json", "{stem}.{suffix}{infix}.index.json")
    return [form.format(stem=stem, infix=infix, suffix=suffix) for suffix, stem in stems.items() for form in forms]
