"""Learning a byte-level BPE tokenizer."""

import json
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from pinfold.data.formats.readers import read_documents
from pinfold.data.sources.files import files_of
from pinfold.data.sources.parts import Part
from pinfold.nodes.tokenizer.spec import TrainTokenizer
from pinfold.spec.errors import InputError


def train_tokenizer(out: Path, settings: TrainTokenizer) -> dict[str, int]:
    tokenizer, special = Tokenizer(models.BPE()), settings.all_special_tokens
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sample = _Sample(settings)
    tokenizer.train_from_iterator(sample.texts(), trainer)
    if sample.fault or not sample.characters:
        raise sample.fault or InputError("The source is empty: it holds no text to learn from.")
    if bos := settings.bos_token:
        marks = [(bos, tokenizer.token_to_id(bos))]
        template = {"single": [bos, "$A"], "pair": [bos, "$A", bos, "$B:1"]}
        tokenizer.post_processor = processors.TemplateProcessing(**template, special_tokens=marks)
    learnt, described = tokenizer.get_vocab_size(), json.loads(tokenizer.to_str())
    # Pad with ids that no text has, so that a model can be sized before the text is seen.
    unused = {f"<unused-{number}>": number for number in range(learnt, settings.vocab_size)}
    described["model"]["vocab"] |= unused
    (out / "tokenizer.json").write_text(json.dumps(described, ensure_ascii=False), "utf-8")
    (out / "tokenizer_config.json").write_text(json.dumps(_config(settings), indent=1) + "\n")
    return {
        "vocab_size": settings.vocab_size,
        "unused": len(unused),
        "characters": sample.characters,
    }


def _config(settings: TrainTokenizer) -> dict[str, object]:
    names = ("pad_token", "eos_token", "bos_token", "chat_template")
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "additional_special_tokens": list(settings.special_tokens),
    } | {name: getattr(settings, name) for name in filter(settings.get, names)}


class _Sample:
    def __init__(self, settings: TrainTokenizer) -> None:
        self._settings = settings
        self.characters = 0
        self.fault: Exception | None = None
        """Any error from reading, kept because `tokenizers` only says its iterator failed."""

    def texts(self) -> Iterator[str]:
        """Yield the first texts of each file, up to its share of the characters that are left."""
        source, most = self._settings.source, self._settings.max_characters
        try:
            files = files_of(source)
            for number, file in enumerate(files):
                limit = self.characters + (most - self.characters) // (len(files) - number)
                for _, text in read_documents(Part(file), source):
                    self.characters += len(text)
                    yield from self._without_special_tokens(text)
                    if self.characters >= limit:
                        break
        except InputError as error:
            self.fault = error

    def _without_special_tokens(self, text: str) -> list[str]:
        """Split a text at its special tokens, on whose letters the trainer would waste merges."""
        pieces = [text]
        for token in self._settings.all_special_tokens:
            pieces = [piece for longer in pieces for piece in longer.split(token)]
        return pieces
