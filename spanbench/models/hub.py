"""Files from the Hugging Face hub, kept in its own cache."""

from contextlib import suppress
from pathlib import Path

from spanbench.conf.registry import require
from spanbench.errors import InputError, one_line


def download(repository: str, file: str, revision: str | None) -> Path:
    """A file that is already cached is used without asking the hub."""
    require(["huggingface_hub"], extra="hub", needed_by=repository)
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return Path(hf_hub_download(repository, file, revision=revision, local_files_only=True))
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        raise InputError(
            f"cannot download {file} from {repository} ({one_line(error, limit=200)}); "
            "check the name and the network, or copy a filled Hugging Face cache to this machine"
        ) from error
