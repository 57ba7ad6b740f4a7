"""What a checkpoint of the experiment's own JAX model keeps, so that it can be sampled alone."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pinfold.nodes.train.spec.functions import Jax
from pinfold.spec import python_source
from pinfold.spec.errors import InputError
from pinfold.spec.model import Transformer
from pinfold.spec.paths import has_revision, why_missing
from pinfold.store.documents import read_document, write_document
from pinfold.store.location import Location

DESCRIPTION_FOLDER = "sampling"
"""The folder within a checkpoint that has the description and the tokenizer."""
_FILE = "model.json"


@dataclass(frozen=True)
class Description:
    model: Transformer
    jax: Jax
    seq_len: int
    weights_sha256: str
    code: dict[str, str]
    """The fingerprint of each of the experiment's modules that the run had imported."""

    @classmethod
    def read(cls, checkpoint: str) -> Self | None:
        """Return the description at a path, or None if the path has another kind of model."""
        if has_revision(checkpoint) or why_missing(checkpoint):
            return None
        if not (stored := read_document(Location.parse(checkpoint) / DESCRIPTION_FOLDER / _FILE)):
            return None
        model, jax = Transformer.from_dict(stored["model"]), Jax.from_dict(stored["jax"])
        return cls(model, jax, stored["seq_len"], stored["weights_sha256"], stored["code"])

    def write(self, checkpoint: Location) -> None:
        write_document(checkpoint / DESCRIPTION_FOLDER / _FILE, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"model": self.model.to_dict(), "jax": self.jax.to_dict()}

    def require_same_code(self) -> None:
        """Refuse imported modules that have changed, since the weights may not suit them."""
        for name, fingerprint in fingerprints_of(self.code).items():
            if fingerprint != self.code[name]:
                raise InputError(
                    f"{name}.py has changed since this model was trained. Restore it with git, or "
                    "train the model again."
                )


def fingerprints_of(modules: Iterable[str]) -> dict[str, str]:
    """Return the fingerprints of those of these modules that have been imported."""
    files = {name: Path(str(sys.modules[name].__file__)) for name in modules if name in sys.modules}
    return {
        name: python_source.fingerprint(python_source.parse(file.read_bytes(), file.name))[:16]
        for name, file in files.items()
    }
