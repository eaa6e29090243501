"""Uploading files to the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from diffusion_rl.errors import InputError, RunError

_NOT_ALLOWED = (401, 403)


def check_repository_name(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except HFValidationError as error:
        raise InputError(f"--push {repository}: expected OWNER/NAME. {error}") from None


def upload(folder: Path, files: Sequence[str], repository: str, message: str) -> str:
    """Upload these files of `folder` and no others, and return the repository's address. A new one is private."""
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=list(files), commit_message=message
        )
    except Exception as error:  # of the network, the hub or its client
        problem = f"--push {repository}: the export is in {folder}, but was not uploaded"
        reason = " ".join(str(error).split())[:400]
        if getattr(getattr(error, "response", None), "status_code", None) in _NOT_ALLOWED:
            advice = "Run `hf auth login`, or set HF_TOKEN, with a token that may write there"
            raise InputError(f"{problem}. {advice} ({reason})") from None
        raise RunError(f"{problem}: {reason}") from None
    return str(address)
