"""Files of a Hugging Face repository at a commit."""

from collections.abc import Sequence
from pathlib import Path

from pinfold.store.cache import cache_folder
from pinfold.store.documents import digest
from pinfold.store.location import Location


def download(path: str, name: str, required: bool = True) -> Path | None:
    """`path` is `hf://OWNER/MODEL@COMMIT[/FOLDER]`. The file is kept in Hugging Face's cache."""
    from huggingface_hub import errors, hf_hub_download

    repository, _, rest = path.removeprefix("hf://").partition("@")
    revision, _, subfolder = rest.partition("/")
    try:
        return Path(
            hf_hub_download(repository, name, subfolder=subfolder or None, revision=revision)
        )
    except errors.EntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client knows a missing file.
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        if required or getattr(response, "status_code", None) != 404:
            raise
        return None


def small_files(path: str, names: Sequence[str], kind: str) -> Path:
    """A folder in our cache with the first of these files, and those of the rest that exist.

    A commit never changes, so the hub is asked only once, for absent files too.
    """
    import filelock

    folder = cache_folder(kind) / digest(path)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            with Location.parse(folder).building() as partial:
                for name in names:
                    if file := download(path.removesuffix(f"/{names[0]}"), name, name == names[0]):
                        (partial / name).write_bytes(file.read_bytes())
    return folder
