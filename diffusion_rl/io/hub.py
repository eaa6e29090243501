"""Files and networks from a folder or the hub, and uploads to it. Missing weights are an error."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from diffusion_rl.config.parsing import read_json
from diffusion_rl.errors import InputError, RunError

_NOT_ALLOWED = (401, 403)


@contextmanager
def loading(what: str, advice: str = "") -> Iterator[None]:
    """Report whatever a library raises while it fetches and reads weights as bad input."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
        message = f"cannot load {what}: {reason}"
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            advice = "It is gated: accept its terms on its page at huggingface.co, and then run `hf auth login`"
        raise InputError(f"{message}. {advice}" if advice else message) from error


def fingerprint(network: torch.nn.Module, settings: str) -> str:
    """A hash of the weights and `settings`, for keying caches of the network's outputs."""
    digest = hashlib.sha256(settings.encode())
    for tensor in network.state_dict().values():
        digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def checksum(network: torch.nn.Module) -> str:
    """Tells changed weights apart. It is quick, and does not depend on their names, which libraries change."""
    raw_bytes = (weight.detach().flatten().view(torch.uint8).numpy() for weight in network.parameters())
    return f"{sum(zlib.crc32(content.data) for content in raw_bytes):x}"


class FoundFile(NamedTuple):
    name: str
    local_path: Path


@dataclass(frozen=True)
class Repository:
    """A pretrained model's files: a local folder or a hub id."""

    name: str
    revision: str | None = None

    def json(self, *files: str) -> dict[str, Any]:
        """The contents of the first of these JSON files that it has."""
        return read_json(self.find(*files).local_path, finite=False)

    def find(self, *files: str) -> FoundFile:
        """The first of `files` that it has."""
        if Path(self.name).is_file():
            raise InputError(f"{self.name} is a single file; give a folder in the library's own layout")
        if Path(self.name).is_dir():
            for file in files:
                if Path(self.name, file).is_file():
                    return FoundFile(file, Path(self.name, file))
            raise InputError(f"{self.name} has no {' or '.join(files)}")
        if self.name.count("/") > 1:  # which no hub id has
            raise InputError(f"cannot load {self.name}: there is no such folder, and it is no hub id")
        with loading(f"{' or '.join(files)} of {self.name}", "It is no folder here, so it was taken for a hub id"):
            for file in files[:-1]:
                with suppress(EntryNotFoundError):
                    return self._download(file)
            return self._download(files[-1])

    def local_path(self, file: str) -> Path | None:
        """Where `file` is once it has been downloaded, or None if there is no such file."""
        if Path(self.name).is_dir():
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        with loading(f"{file} of {self.name}"), suppress(EntryNotFoundError):
            return self._download(file).local_path
        return None

    def _download(self, file: str) -> FoundFile:
        return FoundFile(file, Path(hf_hub_download(self.name, file, revision=self.revision)))

    def network(self, kind: Any, subfolder: str = "", unused: tuple[str, ...] = (), **options: Any) -> Any:
        """A frozen diffusers or transformers model, in fp32 unless told otherwise.

        Weights whose names start with one of `unused` may be missing.
        """
        options.setdefault("dtype", torch.float32)
        options |= {"subfolder": subfolder, "revision": self.revision, "output_loading_info": True}
        what = f"{self.name} {subfolder}".strip()
        with loading(what):
            network, report = self._from_pretrained(kind, options)
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise InputError(f"{what} lacks {len(missing)} weights of a {type(network).__name__}, such as {missing[0]}")
        return network.eval().requires_grad_(False)

    def _from_pretrained(self, kind: Any, options: dict[str, Any]) -> Any:
        """diffusers asks the hub for a model's list of shards, even if all of them are in the cache."""
        try:
            return kind.from_pretrained(self.name, local_files_only=constants.HF_HUB_OFFLINE, **options)
        except Exception:
            if not (constants.HF_HUB_OFFLINE or Path(self.name).is_dir()):
                with suppress(Exception):  # the first failure is the one to report
                    return kind.from_pretrained(self.name, local_files_only=True, **options)
            raise

    def tokenizer(self, kind: Any, subfolder: str = "") -> Any:
        what = f"the tokenizer of {self.name} {subfolder}".strip()
        with loading(what):
            # Offline, AutoTokenizer takes a file that the repository never had for one that it cannot reach.
            saved = self.local_path(Path(subfolder, "tokenizer_config.json").as_posix())
            if saved and constants.HF_HUB_OFFLINE:
                tokenizer = kind.from_pretrained(saved.parent)
            else:
                tokenizer = kind.from_pretrained(self.name, subfolder=subfolder, revision=self.revision)
        words = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        if len(words) <= len(words.all_special_tokens) + 1:  # what transformers makes of missing files
            raise InputError(f"{what} has no vocabulary")
        return tokenizer


def check_repository_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"--push {repository}: expected OWNER/NAME. {error}") from None


def upload(folder: Path, files: Sequence[str], repository: str, message: str, public: bool) -> str:
    """Upload these files of `folder` and no others, and return the address. Only `public` lets everyone see them."""
    hub = HfApi()
    problem = f"--push {repository}: the export is in {folder}, but was not uploaded"
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        if not public and not hub.repo_info(address.repo_id).private:
            raise InputError(f"{problem}, because that repository is public. Add --public if everyone may see it")
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=list(files), commit_message=message
        )
    except InputError:
        raise
    except Exception as error:  # of the network, the hub or its client
        reason = " ".join(str(error).split())[:400]
        if getattr(getattr(error, "response", None), "status_code", None) in _NOT_ALLOWED:
            advice = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there"
            raise InputError(f"{problem}. {advice} ({reason})") from None
        raise RunError(f"{problem}: {reason}") from None
    return str(address)
