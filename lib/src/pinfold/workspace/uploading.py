"""The verb `upload`."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pinfold.analysis.card import card_of
from pinfold.backends.profiles import load_cluster
from pinfold.data.formats.writing import REMOVED
from pinfold.project.published.catalog import latest
from pinfold.project.published.finding import find_published, store_of
from pinfold.spec.errors import InputError, PinfoldError, describe_error
from pinfold.store.documents import Document, encode, read_document
from pinfold.store.location import Location
from pinfold.store.outputs import is_litter
from pinfold.store.scores import ScoreIndex, evaluations_in, without_superseded
from pinfold.workspace.publishing import require_monorepo
from pinfold.workspace.result import Result

_CARD, _DESCRIPTION = "README.md", "pinfold.json"


@dataclass(frozen=True, kw_only=True, repr=False)
class Upload(Result):
    url: str
    repository_type: str
    private: bool
    commit: str
    files: list[str]


def upload(
    name: str, repository: str, *, public: bool = False, cluster: str | None = None
) -> Upload:
    """Upload a published model or data set to a Hugging Face repository, as one commit."""
    import httpx
    from huggingface_hub import get_token  # It reads HF_ENDPOINT as it is imported.

    root = require_monorepo(Path.cwd())
    if not re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", repository, re.ASCII):
        raise InputError(f"A repository is OWNER/NAME, as in my-lab/corpus, not {repository!r}.")
    if not get_token():
        raise InputError("There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")
    if cluster:
        load_cluster(cluster, root)
    publication = latest(root, name)
    folder = find_published(publication, [store := store_of(publication, root)])
    part = "out" if publication["kind"] == "artifact" else "hf"
    if part not in publication["hashes"]:
        raise InputError(f"{name} is a custom model, which has no Hugging Face format.")
    scores = dict(publication.get("final", {}))
    if part == "hf":
        evaluations = without_superseded(evaluations_in(store))
        scores |= ScoreIndex(evaluations).final(folder, folder.record())
    with (folder.location / part).fetched() as local:
        paths = [path for path in (folder.location / part).paths() if not is_litter(path)]
        paths = [path for path in paths if path != REMOVED]  # It samples what was filtered out.
        files: dict[str, Path | bytes] = {path: local / path for path in paths}
        is_model = "config.json" in files and any(path.endswith(".safetensors") for path in files)
        own_text = (local / _CARD).read_text("utf-8", "replace") if _CARD in files else ""
        files[_CARD] = card_of(publication, scores, is_model, own_text).encode()
        # The store's address and the launcher's options may name private places.
        shown = {
            k: value
            for k, value in publication.items()
            if k not in ("store", "arguments", "cluster")
        }
        files[_DESCRIPTION] = encode(shown | {"files": sorted(files)})
        try:
            return _commit(name, repository, "model" if is_model else "dataset", public, files)
        except httpx.HTTPError as error:
            raise PinfoldError(
                f"The upload to {repository} failed: {describe_error(error)}"
            ) from None


def _commit(
    name: str, repository: str, kind: str, public: bool, files: dict[str, Path | bytes]
) -> Upload:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    hub = HfApi()
    url = hub.create_repo(repository, repo_type=kind, private=not public, exist_ok=True)
    state = hub.repo_info(repository, repo_type=kind)
    if not (state.private or public):
        raise InputError(f"{repository} exists, and anyone can read it. Pass --public to go on.")
    existing = set(hub.list_repo_files(repository, repo_type=kind)) - {".gitattributes"}
    earlier: Document = {}
    if _DESCRIPTION in existing:
        with tempfile.TemporaryDirectory(prefix="pinfold-") as scratch:
            file = hub.hf_hub_download(repository, _DESCRIPTION, repo_type=kind, cache_dir=scratch)
            earlier = read_document(Location.parse(file), ["name", "files"]) or {}
    if existing and earlier.get("name") != name:
        raise InputError(
            f"{repository} holds {earlier.get('name') or min(existing)}, and no earlier upload of "
            f"{name}. Choose another repository."
        )
    # A shard that an earlier version left there would be read as part of this one.
    stale = existing & set(earlier.get("files", ())) - files.keys()
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path) for path in sorted(stale)),
        *(CommitOperationAdd(path, content) for path, content in files.items()),
    ]
    commit = hub.create_commit(
        repository, operations, repo_type=kind, commit_message=f"Upload {name}"
    )
    reach = "private" if state.private else "public"
    return Upload(
        url=str(url),
        repository_type=kind,
        private=bool(state.private),
        commit=commit.oid,
        files=sorted(files),
        text=f"Uploaded {len(files)} files of {name} to {url}, which is {reach}.",
    )
