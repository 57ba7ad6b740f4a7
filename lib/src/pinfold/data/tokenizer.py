"""A Hugging Face tokenizer, read from its files without transformers."""

import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.data.files import reading
from pinfold.data.hub import small_files
from pinfold.spec.data import has_revision, why_missing
from pinfold.spec.errors import InputError
from pinfold.store.documents import digest
from pinfold.store.location import Location

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
)
_ROLES = ("bos", "eos", "pad", "unk")


def tokenizer_digest(path: str) -> str:
    """Names a tokenizer's content. One at a hub revision is named without a download."""
    if has_revision(path) or why_missing(path):
        return digest(path)
    files = Tokenizer.load(path).files
    return digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


@dataclass(frozen=True, eq=False)
class Tokenizer:
    path: str
    files: dict[str, bytes]

    @classmethod
    def load(cls, path: str) -> "Tokenizer":
        with reading(f"the tokenizer {path}"):
            folder = Location.parse(
                small_files(path, _FILES, "tokenizers") if has_revision(path) else path
            )
            if folder.name == "tokenizer.json":
                folder = Location.parse(str(folder).removesuffix("/tokenizer.json"))
            files = {name: (folder / name).read() for name in _FILES if (folder / name).exists()}
        if "tokenizer.json" not in files:
            raise InputError(
                f"There is no tokenizer.json in {path}. data.tokenizer must be a folder that "
                "`save_pretrained` wrote, or hf://OWNER/MODEL@COMMIT."
            )
        tokenizer = cls(path, files)
        # A model's config matters only where it alone names the end-of-document token, as GPT-2's.
        if tokenizer._named_token("eos"):
            files.pop("config.json", None)
        return tokenizer

    @functools.cached_property
    def backend(self) -> Any:
        import tokenizers

        with reading(f"{self.path}/tokenizer.json"):
            backend = tokenizers.Tokenizer.from_str(self._text("tokenizer.json"))
        # A saved tokenizer may carry either, and would then cut or pad documents in silence.
        backend.no_truncation()
        backend.no_padding()
        return backend

    @functools.cached_property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values(), default=-1)) + 1

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """By role: `eos` always, and `bos`, `pad` and `unk` where the tokenizer has them."""
        tokens = {role: self._named_token(role) or self._numbered_token(role) for role in _ROLES}
        tokens["unk"] = tokens["unk"] or getattr(self.backend.model, "unk_token", None)
        known = {r: t for r, t in tokens.items() if t and self.backend.token_to_id(t) is not None}
        if "eos" not in known:
            raise InputError(
                f"The tokenizer {self.path} has no end-of-document token. Name a token of its "
                "vocabulary as eos_token in its tokenizer_config.json."
            )
        return known

    def special_id(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else int(self.backend.token_to_id(token))

    @property
    def eos_id(self) -> int:
        return int(self.backend.token_to_id(self.special_tokens["eos"]))

    @property
    def pad_id(self) -> int:
        pad = self.special_id("pad")
        return self.eos_id if pad is None else pad

    @property
    def chat_template(self) -> object:
        if "chat_template.jinja" in self.files:
            with reading(f"{self.path}/chat_template.jinja"):
                return self._text("chat_template.jinja")
        return self._json("tokenizer_config.json").get("chat_template")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's ids, ending in exactly one end-of-document token."""
        eos = self.eos_id
        encoded = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]
        return [ids if ids[-1:] == [eos] else [*ids, eos] for ids in encoded]

    def _named_token(self, role: str) -> str | None:
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            token = self._json(name).get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                return token
        return None

    def _numbered_token(self, role: str) -> str | None:
        number = self._json("config.json").get(f"{role}_token_id")
        return self.backend.id_to_token(number) if isinstance(number, int) and number >= 0 else None

    def _text(self, name: str) -> str:
        return self.files[name].decode(json.detect_encoding(self.files[name]))

    def _json(self, name: str) -> dict[str, Any]:
        with reading(f"{self.path}/{name}"):
            return dict(json.loads(self.files.get(name, b"{}")))
