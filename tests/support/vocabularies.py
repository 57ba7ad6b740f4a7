"""Small tokenizers of the three kinds that popular models have, and models that follow a script."""

import functools
import json

import numpy as np
from hypothesis import strategies as st
from safetensors.numpy import save_file
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from pinfold.inference.choosing import extend
from pinfold.inference.model import Model
from pinfold.inference.runtime import Loaded, OptionScore

KINDS = ("byte-level", "sentencepiece", "byte-fallback")
_WORDS = ["sun", "flower", "sunflower", "set", "sunset", "is", "a", "7", "é", "日本", "ไทย", "."]
_GAPS = ["", " ", "  ", "\n", "\n\n"]
TEXTS = st.lists(st.sampled_from([*_WORDS, *_GAPS]), min_size=1, max_size=8).map("".join)
RARE_TEXTS = st.lists(st.sampled_from([*_WORDS, *_GAPS, "語", "🌊", "ข้"]), max_size=8).map("".join)
"""These have characters that a vocabulary of bytes spells with several tokens."""
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@functools.cache
def backend_of(kind):
    """Return GPT-2's kind of tokenizer, T5's or Llama 2's. The last two put a BOS first."""
    special = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>"]
    backend, alphabet = Backend(models.BPE(unk_token="<unk>")), list(map(chr, range(32, 127)))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    elif kind == "sentencepiece":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(), [*alphabet[1:], *"語🌊ข้"]
    else:
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, alphabet = normalizers.Sequence(spaces), alphabet[1:]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 70,
        special_tokens=special,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([f"{a}{gap}{a}" for a in _WORDS for gap in _GAPS], trainer)
    if kind == "byte-fallback":
        saved = json.loads(backend.to_str())
        vocabulary = saved["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        saved["model"]["byte_fallback"] = True
        backend = Backend.from_str(json.dumps(saved))
    if kind != "byte-level":
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return backend


def write_model(folder, kind, template=CHATML, head=None, name="lm_head.weight", **config):
    """Write a model's tokenizer and config, and no weights but any `head`."""
    folder.mkdir(parents=True, exist_ok=True)
    backend_of(kind).save(str(folder / "tokenizer.json"))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_attention_heads": 2, "vocab_size": backend_of(kind).get_vocab_size()}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **config}))
    if head is not None:
        save_file({name: head}, folder / "model.safetensors")
    return str(folder)


class ScriptedRuntime:
    """Writes the ids of its `script` and then an EOS, and keeps the options that it scores."""

    def __init__(self, model):
        self.script, self.options, self.prompts = [], [], []
        self._rows, self._eos = model.weights.model.vocab_size, model.tokenizer.eos_id

    def score(self, options):
        self.options += options
        return [OptionScore([-1.0], False)] * len(options)

    def write(self, drafts):
        for draft in drafts:
            self.prompts.append(draft.prompt)
            for token in (*self.script, self._eos):
                if not draft.is_done:
                    extend([draft], (np.arange(self._rows) == token).astype("f4")[None])
            yield draft


def scripted(folder, kind, seq_len=None, **more):
    model = Model(write_model(folder, kind, **more), seq_len)
    return Loaded(model, f"{__name__}:{ScriptedRuntime.__name__}")


def spelled(kind, text):
    """Return ids that spell a text a character at a time, with no space before it."""
    backend = backend_of(kind)
    lead = len(backend.encode("|", add_special_tokens=False).ids)
    letters = (backend.encode(f"|{letter}", add_special_tokens=False).ids[lead:] for letter in text)
    return [number for ids in letters for number in ids]
