"""A trained model as it is scored and sampled: its files, its tokenizer and its context."""

import functools
import re
from collections.abc import Collection

from pinfold.data.tokens.prompter import Prompter
from pinfold.data.tokens.tokenizer import Tokenizer, tokenizer_digest
from pinfold.engines.registry import OWN_MODEL_RUNTIME, RUNTIMES
from pinfold.models.description import DESCRIPTION_FOLDER, Description
from pinfold.models.pretrained import Pretrained
from pinfold.spec.errors import InputError, PinfoldError
from pinfold.spec.model import Transformer
from pinfold.store.documents import digest
from pinfold.store.runs import NodeFolder
from pinfold.store.supplies import Supplies

MAX_DEFAULT_SEQ_LEN = 8192
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def checkpoint_at(path: str) -> tuple[NodeFolder, int] | None:
    """Return the run's folder and the step if a model's path is a checkpoint's, or else None."""
    match = re.fullmatch(r"(.+)/checkpoints/step-(\d+)/?", path)
    return (NodeFolder.open(match[1]), int(match[2])) if match else None


class Model(Prompter):
    def __init__(
        self,
        path: str,
        seq_len: int | None = None,
        template: str | None = None,
        dtype: str | None = None,
        supplies: Supplies | None = None,
        tokenizer: str | None = None,
    ) -> None:
        """Name a model, whose `tokenizer` may lie elsewhere. Nothing is read yet.

        `supplies` has the locked tool or environment of a server that is to run the model.
        """
        super().__init__(path, template)
        self._other_tokenizer = tokenizer
        self.weights, self._seq_len = Pretrained(path), seq_len
        self.dtype, self.supplies = dtype or "float32", supplies

    @functools.cached_property
    def own(self) -> Description | None:
        """The description, if the path is a checkpoint of the experiment's own JAX model."""
        return Description.read(self.path)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.tokenizer_path)
        if tokenizer.learnt_size > self.vocab_size:
            raise InputError(
                f"The tokenizer in {self.path} has {tokenizer.size:,} tokens, and the model only "
                f"{self.vocab_size:,}. Put the model's own tokenizer there."
            )
        tokenizer.check_plain_text()
        return tokenizer

    @functools.cached_property
    def positions(self) -> int:
        """The most tokens that the model takes, or 0 if its config does not say."""
        if self.own:
            return self.own.seq_len
        config = self.weights.config.get("text_config") or self.weights.config
        return int(next(filter(None, map(config.get, _POSITIONS)), 0))

    @functools.cached_property
    def seq_len(self) -> int:
        most = self.positions
        if most and (self._seq_len or 0) > most:
            raise InputError(f"{self.path} has {most:,} positions. Lower seq_len to that.")
        return self._seq_len or min(most or MAX_DEFAULT_SEQ_LEN, MAX_DEFAULT_SEQ_LEN)

    @property
    def configured_stop_ids(self) -> list[int]:
        return [] if self.own else self.weights.stop_ids

    @functools.cached_property
    def shape(self) -> Transformer:
        return self.own.model if self.own else self.weights.model

    @property
    def vocab_size(self) -> int:
        return self.shape.vocab_size

    @property
    def tokenizer_path(self) -> str:
        usual = f"{self.path}/{DESCRIPTION_FOLDER}" if self.own else self.path
        return self._other_tokenizer or usual

    def digest(self) -> str:
        weights = self.own.to_dict() if self.own else self.weights.digest()
        return digest([weights, tokenizer_digest(self.tokenizer_path)])

    def require_digest(self, expected: str) -> None:
        if self.digest() != expected:
            raise PinfoldError(f"The model at {self.path} is not the one in the id. Launch again.")

    def runtime(self, packages: Collection[str]) -> str:
        """Return the runtime that suits this model, among those that these packages allow."""
        if self.own:
            return OWN_MODEL_RUNTIME
        has_levanter = "marin-levanter" in packages and self.weights.model.is_native
        return RUNTIMES["levanter" if has_levanter else "torch"]
