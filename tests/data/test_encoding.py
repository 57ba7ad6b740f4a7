"""Looking words up gives the ids that `tokenizers` gives the whole text."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, models, normalizers, processors, trainers
from tokenizers import Tokenizer as Backend
from tokenizers import pre_tokenizers as rules

from pinfold import PinfoldError
from pinfold.data.tokens import encoding
from pinfold.data.tokens.placed_tokens import PlacingEncoder
from pinfold.data.tokens.tokenizer import Tokenizer

PIECES = [
    *"ab1 .'\n\r\t\xa0\x1c\x85\u0301\u2003\u3000é字",
    "  ",
    "'s",
    "<eos>",
    "<bos>",
    "<tag>",
    "23",
    "ab",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8"), max_size=30).map("".join)


def bytes_after(*first, **options):
    return rules.Sequence([*first, rules.ByteLevel(add_prefix_space=False, **options)])


RULES = {
    "gpt2": rules.ByteLevel(add_prefix_space=False),
    "prefix space": rules.ByteLevel(add_prefix_space=True),
    "smollm2": bytes_after(rules.Digits(individual_digits=True)),
    "words": rules.WhitespaceSplit(),
    "words and marks": rules.Whitespace(),
    **{
        f"split {number}": bytes_after(rules.Split(Regex(pattern), "isolated"), use_regex=False)
        for number, pattern in enumerate(sorted(encoding._SPLIT_RULES))
    },
}
JOINING = {"bytes": bytes_after(use_regex=False), "metaspace": rules.Metaspace(split=False)}


@functools.cache
def trained(rule, framed=False, **habits):
    """On text in which every pair of pieces is common, so that it merges all that it may."""
    backend = Backend(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = (RULES | JOINING)[rule]
    special = ["<unk>", "<eos>", "<bos>"]
    alphabet = rules.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([a + b + c for a in PIECES for b in PIECES for c in "a 1"], trainer)
    backend.add_tokens([AddedToken("<tag>", **habits), "   "])
    if framed:
        backend.normalizer = normalizers.NFC()
        marks = [("<bos>", 2), ("<eos>", 1)]
        backend.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, marks)
    config = json.dumps({"eos_token": "<eos>", "bos_token": "<bos>"}).encode()
    files = {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": config}
    return Tokenizer(rule, files)


def assert_same_ids(tokenizer, texts):
    encoder = encoding.Encoder(tokenizer)
    assert encoder.encode(texts) == list(map(encoder.as_bytes, tokenizer.encode(texts)))


@pytest.mark.parametrize("framed", [False, True])
@pytest.mark.parametrize("rule", RULES)
@settings(max_examples=30)
@given(st.lists(TEXTS, min_size=5, max_size=10))
def test_any_text_gets_the_librarys_ids(rule, framed, texts):
    tokenizer = trained(rule, framed, lstrip=framed)
    assert encoding.keeps_words_apart(tokenizer.backend)
    assert_same_ids(tokenizer, [*texts, " ".join(texts)])


@pytest.mark.parametrize("rule", RULES)
def test_every_three_pieces_do_and_so_does_a_text_in_slices(rule, monkeypatch):
    monkeypatch.setattr(encoding, "_SLICE_CHARACTERS", 3)
    monkeypatch.setattr(encoding, "_MOST_WORDS", 200)
    texts = [f"{a}{b} {c}" for a in PIECES for b in PIECES for c in PIECES[:8]]
    assert_same_ids(trained(rule), [*texts, "".join(texts), " ".join(texts) + " "])


@pytest.mark.parametrize(
    ("rule", "habits"), [*((r, {}) for r in JOINING), ("gpt2", {"rstrip": True})]
)
def test_a_tokenizer_that_joins_words_gets_whole_texts_and_the_check_would_notice(
    rule, habits, monkeypatch
):
    tokenizer, texts = trained(rule, **habits), ["a a <tag> 1 1 b a"]
    assert not encoding.keeps_words_apart(tokenizer.backend)
    assert_same_ids(tokenizer, texts)
    monkeypatch.setattr(encoding, "keeps_words_apart", lambda _: True)
    with pytest.raises(PinfoldError, match="other ids than it gives its words"):
        encoding.Encoder(tokenizer).encode(texts)


@pytest.mark.parametrize("rule", [*RULES, "metaspace"])
@settings(max_examples=40)
@given(st.lists(TEXTS, min_size=2, max_size=4).map(" ".join))
def test_each_place_in_a_chat_has_the_token_that_the_librarys_offsets_give(rule, text):
    tokenizer = trained(rule)
    ours = PlacingEncoder(tokenizer).encode(text)
    theirs = tokenizer.backend.encode(text, add_special_tokens=False)
    assert ours.ids.tolist() == theirs.ids
    for place in range(len(text) + 1):
        before = sum(start < place for start, _ in theirs.offsets)
        ended = sum(end <= place for _, end in theirs.offsets)
        assert (ours.starting_before(place), ours.holding(place)) == (before, min(before, ended))
