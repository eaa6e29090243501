"""Where a checkpoint's parts come from: a diffusers folder, the hub, or one `.safetensors` file."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils as converters
from safetensors import safe_open
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository, loading

log = redaction.logger(__name__)


INDEX = "model_index.json"
_HALF_PRECISION = ("fp16", "bf16")

# A file that holds a whole pipeline has keys that start like this. Any other file is the denoiser alone.
_VAE_KEYS = ("first_stage_model.", "vae.")
_CLIP_KEYS = ("cond_stage_model.", "conditioner.embedders.", "text_encoders.clip_")
_T5_KEYS = ("text_encoders.t5xxl.",)
_T5 = "text_encoders.t5xxl.transformer."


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

    @property
    def reads_text(self) -> bool:
        return self.has("text_encoder")

    def scheduler(self) -> dict[str, Any]:
        return self.json("scheduler/scheduler_config.json", "scheduler_config.json")

    def config_of(self, component: str) -> dict[str, Any]:
        return self.json(f"{component}/config.json")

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


@dataclass(frozen=True)
class SingleFile(Source):
    """The weights are in `file`. The repository gives the configs, the tokenizers and the parts that it lacks."""

    file: str = ""
    is_guessed: bool = False

    def scheduler(self) -> dict[str, Any]:
        """With what the file's markers say, as ComfyUI and AUTOMATIC1111 read them."""
        keys, metadata = read_header(self.file)
        if any(key.startswith("edm_") for key in keys):
            raise InputError(f"{self.file} is marked as an EDM model, which is not supported")
        marked: dict[str, Any] = {}
        if "v_pred" in keys or metadata.get("modelspec.prediction_type") == "v":
            marked["prediction_type"] = "v_prediction"
        elif metadata.get("modelspec.prediction_type") == "epsilon":
            marked["prediction_type"] = "epsilon"
        if "ztsnr" in keys:
            marked |= {"_class_name": "DDIMScheduler", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
        saved = super().scheduler()
        if "FlowMatch" in saved.get("_class_name", ""):
            return saved
        if marked:
            log.info("%s is marked with %s", self.file, {key: marked[key] for key in marked if key != "_class_name"})
        return saved | marked

    def holds(self, kind: Any, name: str) -> bool:
        keys, _ = read_header(self.file)
        if name == "vae":
            return any(key.startswith(_VAE_KEYS) for key in keys)
        if name.startswith("text_encoder"):
            if kind.__name__.startswith("CLIP"):
                return any(key.startswith(_CLIP_KEYS) for key in keys)
            return kind.__name__.startswith("T5") and any(key.startswith(_T5_KEYS) for key in keys)
        return True

    def load(self, kind: Any, subfolder: str, **options: Any) -> Any:
        if self.holds(kind, subfolder):
            return self._converted(kind, subfolder, **options)
        log.info("%s has no %s, so it is taken from %s", self.file, subfolder, self.name)
        return super().load(kind, subfolder, **options)

    def matrix_dtypes(self, kind: Any, subfolder: str) -> set[str]:
        others = (*_VAE_KEYS, *_CLIP_KEYS, *_T5_KEYS)
        return {dtype for key, dtype in matrix_dtypes(Path(self.file)).items() if not key.startswith(others)}

    def only_vae(self, kind: Any) -> Any:
        return self._converted(kind, "vae")

    def _converted(self, kind: Any, subfolder: str, dtype: Any = torch.float32, **options: Any) -> Any:
        what = f"the {subfolder} of {self.file}"
        if subfolder == "vae" and kind.__name__ != "AutoencoderKL":
            raise InputError(f"{what}: diffusers cannot read a {kind.__name__} from a single file; give its folder")
        tensors = _tensors(self.file)
        if dtype == "auto":
            dtype = _common_dtype(
                {own for key, own in matrix_dtypes(Path(self.file)).items() if key.startswith(_T5_KEYS)}
            )
        if kind.__name__.startswith("QwenImage"):  # whose converter does not know ComfyUI's prefix
            tensors = {key.removeprefix("model.diffusion_model."): tensor for key, tensor in tensors.items()}
        if f"{_T5}shared.weight" in tensors:  # ComfyUI saves only one of these tied weights
            tensors.setdefault(f"{_T5}encoder.embed_tokens.weight", tensors[f"{_T5}shared.weight"])
        options |= {"config": self.name, "subfolder": subfolder, "torch_dtype": dtype}
        with loading(what, f"Its configs are those of {self.name}; model.config can name others"):
            if hasattr(kind, "from_single_file"):
                network = kind.from_single_file(tensors, **options)
            elif kind.__name__.startswith("CLIP"):
                network = converters.create_diffusers_clip_model_from_ldm(kind, tensors, **options)
            else:
                network = converters.create_diffusers_t5_model_from_checkpoint(kind, tensors, **options)
        if missing := [name for name, weight in network.named_parameters() if weight.is_meta]:
            raise InputError(f"{what} lacks {len(missing)} weights of a {kind.__name__}, such as {missing[0]}")
        return network.eval().requires_grad_(False)


def check_checkpoint(file: str) -> None:
    keys, _ = read_header(file)
    if any("lora_" in key or ".lora." in key for key in keys):
        raise InputError(f"{file} is a LoRA; name its base model in model.pretrained, and it in load.path")
    # diffusers would read such weights without their scales.
    if any(key.endswith(("scaled_fp8", ".scale_weight", ".weight_scale", ".absmax")) for key in keys):
        raise InputError(f"{file} is already quantised with scales, which is not supported; use the full file")


def guess_configs(file: str) -> str:
    """The hub repository whose configs diffusers would use for this file."""
    with loading(file):
        repository = converters.fetch_diffusers_config(_tensors(file))["pretrained_model_name_or_path"]
    if doubt := _doubt_about(repository, read_header(file)[0]):
        raise InputError(f"{file}: {doubt}. Set model.config to the hub id or the folder of the model that it is like")
    _announce_guess(file, repository)
    return repository


@cache  # a run opens its model several times, and should say this once
def _announce_guess(file: str, repository: str) -> None:
    log.info("%s is taken for a model like %s; model.config can name another, or a local folder", file, repository)


def _doubt_about(guess: str, keys: list[str]) -> str | None:
    """Why diffusers' guess cannot be trusted. Stable Diffusion 1.5 is its answer to any file that it does not know."""
    if "z-image" in guess.lower():
        return "Z-Image and Z-Image Turbo have the same keys, and other schedules"
    if "flux.2" in guess.lower():
        return "the FLUX.2 models, and their distilled forms, cannot be told apart by their keys"
    if "stable-diffusion-2" in guess:
        return "Stable Diffusion 2's files do not say whether they predict noise or v"
    is_an_early_unet = any("input_blocks." in key for key in keys) and not any("label_emb." in key for key in keys)
    if "v1-5" in guess and not is_an_early_unet:
        return "its family cannot be told from its keys"
    return None


def read_header(file: str) -> tuple[list[str], dict[str, str]]:
    if not Path(file).is_file():
        raise InputError(f"{file}: no such file")
    with loading(file), safe_open(file, "pt") as opened:
        return list(opened.keys()), opened.metadata() or {}


def _tensors(file: str) -> dict[str, Tensor]:
    """They are mapped, and read from the disk only when they are used."""
    return converters.load_single_file_checkpoint(file)
