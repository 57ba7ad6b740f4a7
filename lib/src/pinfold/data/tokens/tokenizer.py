"""A Hugging Face tokenizer, read from its files without transformers.

It is `tokenizer.json`, with the tokens that the files beside it add. transformers 4 reads that
too. So does 5, but for classes whose rules it builds anew, such as `GPT2Tokenizer`.
"""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.data.sources.files import reading
from pinfold.data.sources.hub import small_files
from pinfold.nodes.train.spec.data import Data
from pinfold.spec.errors import InputError
from pinfold.spec.paths import has_revision, why_missing
from pinfold.store.documents import digest
from pinfold.store.location import Location

_CONFIG = "tokenizer_config.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_FILES = (
    "tokenizer.json",
    _CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    *_TEMPLATES.values(),
    "config.json",
)
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
"""The roles of special tokens, in the order in which transformers numbers new ones."""
_HABITS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_CLASS_RULES = {
    "GPT2Tokenizer": (None, "ByteLevel"),
    "GPTNeoXTokenizer": ("NFC", "ByteLevel"),
    "LlamaTokenizer": (None, "Metaspace"),
    "Qwen2Tokenizer": ("NFC", "Sequence"),
}
"""The kinds of normalizer and pre-tokenizer that transformers 5 builds for each class."""


def tokenizer_digest(path: str) -> str:
    """Return the digest of a tokenizer's content. One at a hub revision is not downloaded."""
    if has_revision(path) or why_missing(path):
        return digest(path)
    return Tokenizer.load(path).sha256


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
        if _content(tokenizer._config.get("eos_token")):
            files.pop("config.json", None)
        if "added_tokens_decoder" in tokenizer._config:
            files.pop("added_tokens.json", None)
        return tokenizer

    @classmethod
    def of(cls, data: Data) -> "Tokenizer":
        """Load a run's tokenizer, and add the run's new special tokens to it."""
        tokenizer = cls.load(data.tokenizer)
        if not data.special_tokens:
            return tokenizer
        tokenizer.backend.add_special_tokens(list(data.special_tokens))
        grown = {"tokenizer.json": tokenizer.backend.to_str().encode()}
        return cls(tokenizer.path, tokenizer.files | grown)

    def to_dict(self) -> dict[str, Any]:
        """Return the tokenizer as JSON, for a process that cannot read its folder."""
        files = {name: base64.b64encode(content).decode() for name, content in self.files.items()}
        return {"path": self.path, "files": files}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Tokenizer":
        files = {name: base64.b64decode(text) for name, text in values["files"].items()}
        return cls(values["path"], files)

    @functools.cached_property
    def sha256(self) -> str:
        return digest({name: hashlib.sha256(c).hexdigest() for name, c in self.files.items()})

    @functools.cached_property
    def backend(self) -> Any:
        import tokenizers

        with reading(f"{self.path}/tokenizer.json"):
            backend = tokenizers.Tokenizer.from_str(self._text("tokenizer.json"))
        # A saved tokenizer may carry any of these, and would cut, pad or split at random.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        with reading(f"the added tokens of {self.path}"):
            self._add_tokens(backend)
        backend.encode_special_tokens = self.splits_special_tokens
        return backend

    @property
    def splits_special_tokens(self) -> bool:
        """Whether text that spells a special token is taken as plain text."""
        return bool(self._config.get("split_special_tokens"))

    @functools.cached_property
    def size(self) -> int:
        return int(max(self.backend.get_vocab().values(), default=-1)) + 1

    @property
    def learnt_size(self) -> int:
        """The size of the vocabulary without the tokens that were added after the others."""
        return int(max(self.backend.get_vocab(with_added_tokens=False).values(), default=-1)) + 1

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """The special tokens by role: always `eos`, and `bos`, `pad`, `unk` and more if present."""
        tokens = {role: self._numbered_token(role) for role in ("bos", "eos", "pad", "unk")}
        tokens |= {role: _content(token) for role, token in self._named_tokens.items()}
        tokens["unk"] = tokens["unk"] or getattr(self.backend.model, "unk_token", None)
        known = {r: t for r, t in tokens.items() if t and self.backend.token_to_id(t) is not None}
        if "eos" not in known:
            raise self._without_eos()
        return known

    def special_id(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else int(self.backend.token_to_id(token))

    @functools.cached_property
    def eos_id(self) -> int:
        return int(self.backend.token_to_id(self.special_tokens["eos"]))

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The token for unknown text, unless it is also the BOS or the EOS, as GPT-2's is."""
        unknown = self.special_id("unk")
        return None if unknown in (self.eos_id, self.special_id("bos")) else unknown

    @property
    def pad_id(self) -> int:
        pad = self.special_id("pad")
        return self.eos_id if pad is None else pad

    @property
    def chat_template(self) -> object:
        """The template's text, or a list of several, each with its `name` and `template`."""
        with reading(f"the chat template of {self.path}"):
            texts = {n: self._text(file) for n, file in _TEMPLATES.items() if file in self.files}
        if "tool_use" in texts:
            return [{"name": name, "template": text} for name, text in texts.items()]
        return texts.get("default") or self._config.get("chat_template")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, ending in exactly one end-of-document token."""
        return [[*ids, self.eos_id] for ids in self.encode_open(texts)]

    def encode_open(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, with no closing EOS, and no second BOS if it spells its own."""
        encoded = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]
        doubled = [self.special_id("bos")] * 2
        for ids in encoded:
            while ids and ids[-1] == self.eos_id:
                ids.pop()
            if ids[:2] == doubled:
                del ids[0]
        return encoded

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]] | None:
        """The ids that the tokenizer puts before and after any text, or None if that is unknown."""
        encoding = self.backend.encode(self.backend.id_to_token(self.size - 1))
        text_places = [at for at, number in enumerate(encoding.sequence_ids) if number is not None]
        return (
            (encoding.ids[: text_places[0]], encoding.ids[text_places[-1] + 1 :])
            if text_places
            else None
        )

    def opening_ids(self, ids: Sequence[int]) -> list[int]:
        """Return the BOS that these ids start with, or all that the tokenizer put before them."""
        candidates = (self.frame[0] if self.frame else [], [self.special_id("bos")])
        matches = (len(opening) for opening in candidates if list(ids[: len(opening)]) == opening)
        return list(ids[: max(matches, default=0)])

    def check_plain_text(self) -> None:
        """Raise if `add_bos_token` or `add_prefix_space` contradicts `tokenizer.json`.

        Some classes follow these settings in one version of transformers and not the other.
        """
        if self._config.get("tokenizer_class") in _PLAIN_CLASSES:
            return
        config, backend = self._config, self.backend
        marked = backend.encode(backend.id_to_token(self.size - 1))
        adds_bos = marked.special_tokens_mask[:1] == [1] and marked.ids[0] == self.special_id("bos")
        if "bos" in self.special_tokens and config.get("add_bos_token") not in (None, adds_bos):
            raise self._contradiction("add_bos_token")
        adds_space = getattr(backend.pre_tokenizer, "add_prefix_space", None)
        if adds_space is not None and config.get("add_prefix_space") not in (None, adds_space):
            raise self._contradiction("add_prefix_space")

    def is_rebuilt_otherwise(self) -> bool:
        """Whether transformers 5 gives this tokenizer's class other rules than its file has."""
        rules = _CLASS_RULES.get(str(self._config.get("tokenizer_class")).removesuffix("Fast"))
        parts = (self.backend.normalizer, self.backend.pre_tokenizer)
        return rules not in (None, tuple(None if p is None else type(p).__name__ for p in parts))

    def leaves_to_its_class(self, key: str) -> bool:
        """Whether the files omit a setting, so that transformers may use its class's default."""
        return self._config.get("tokenizer_class") not in _PLAIN_CLASSES and key not in self._config

    def _add_tokens(self, backend: Any) -> None:
        from tokenizers import AddedToken

        def added(token: Any, **habits: bool) -> Any:
            settings = token if isinstance(token, dict) else {}
            stated = {key: settings[key] for key in _HABITS if key in settings}
            return AddedToken(_content(token), **stated | habits)

        def present() -> set[str]:
            return {token.content for token in backend.get_added_tokens_decoder().values()}

        special = [*self._named_tokens.values(), *self._more_special_tokens()]
        numbered = sorted(self._numbered_additions(special, present()), key=lambda pair: pair[0])
        backend.add_tokens([added(token) for _, token in numbered])
        for number, token in numbered:
            if (actual := backend.token_to_id(_content(token))) != number:
                raise InputError(
                    f"The files of the tokenizer {self.path} disagree: one gives the added token "
                    f"{_content(token)!r} the id {number}, and it comes out as {actual}. Load the "
                    "tokenizer in transformers, check it, and save it again."
                )
        eos = _content(self._named_tokens.get("eos"))
        if eos and backend.token_to_id(eos) is None:
            raise self._without_eos()
        known = present()
        backend.add_tokens([added(t, special=True) for t in special if _content(t) not in known])

    def _numbered_additions(
        self, special: list[object], present: set[str]
    ) -> Iterator[tuple[int, object]]:
        listed = self._config.get("added_tokens_decoder") or {}
        yield from ((int(number), token) for number, token in listed.items())
        for text, number in self._json("added_tokens.json").items():
            if text not in present:
                yield number, {"content": text, "special": text in map(_content, special)}

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        """The tokenizer's config, merged with the older `special_tokens_map.json`.

        The older file has the last word, unless the config lists its added tokens itself.
        """
        config, older = self._json(_CONFIG), self._json("special_tokens_map.json")
        if "added_tokens_decoder" in config:
            return config | {"eos_token": config.get("eos_token") or older.get("eos_token")}
        kept = {key: config[key] for key in ("additional_special_tokens",) if key in config}
        return config | older | kept

    @functools.cached_property
    def _named_tokens(self) -> dict[str, object]:
        extra = self._config.get("extra_special_tokens")
        named = {f"{role}_token": None for role in _ROLES} | self._config
        named |= extra if isinstance(extra, dict) else {}
        return {
            key.removesuffix("_token"): token
            for key, token in named.items()
            if key.endswith("_token") and _content(token)
        }

    def _more_special_tokens(self) -> Iterator[object]:
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(tokens := self._config.get(key), list):
                yield from filter(_content, tokens)

    def _numbered_token(self, role: str) -> str | None:
        number = self._json("config.json").get(f"{role}_token_id")
        return self.backend.id_to_token(number) if isinstance(number, int) and number >= 0 else None

    def _without_eos(self) -> InputError:
        return InputError(
            f"The tokenizer {self.path} has no end-of-document token. Name a token of its "
            f"vocabulary as eos_token in its {_CONFIG}."
        )

    def _contradiction(self, key: str) -> InputError:
        return InputError(
            f"The tokenizer {self.path} has {key}: {json.dumps(self._config[key])} in its "
            f"{_CONFIG}, and its tokenizer.json does otherwise. Which of them transformers follows "
            "depends on its version and the class. Remove "
            f"{key} to follow tokenizer.json, or make the two agree."
        )

    def _text(self, name: str) -> str:
        return self.files[name].decode(json.detect_encoding(self.files[name]))

    def _json(self, name: str) -> dict[str, Any]:
        with reading(f"{self.path}/{name}"):
            return dict(json.loads(self.files.get(name, b"{}")))


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None
