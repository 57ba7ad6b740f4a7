"""Decoding, stops, joins and cuts on three kinds of tokenizer, beside transformers and lm-eval."""

import collections
import functools
import io
import json
import math
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import postprocess_generated_text
from transformers import AutoTokenizer

from pinfold import InputError
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.choices import Asked
from pinfold.data.sets.prompts import Prompt
from pinfold.data.tokens.continuations import ENCODED_APART
from pinfold.data.tokens.tasks import encode_question
from pinfold.nodes.evaluate.work.benchmark_model import HarnessModel
from pinfold.nodes.evaluate.work.likelihoods import score_texts
from pinfold.nodes.evaluate.work.sheet import Sheet
from pinfold.spec.sampling import Sampling
from support.vocabularies import KINDS, RARE_TEXTS, TEXTS, backend_of, scripted, spelled

on_each_kind = pytest.mark.parametrize("kind", KINDS)
quick = settings(max_examples=60)
BOS = 1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def load(kind, seq_len=None):
        loaded = scripted(tmp_path_factory.mktemp("model"), kind, seq_len)
        return loaded, AutoTokenizer.from_pretrained(loaded.model.path)

    return load


def written(loaded, prompt, ids, **sampling):
    loaded.runtime.script = ids
    ((_, (completion,)),) = loaded.sample(
        [Prompt(prompt)], Sampling(**{"max_tokens": 999} | sampling)
    )
    return completion


def request(*arguments):
    return SimpleNamespace(args=arguments)


@on_each_kind
@quick
@given(TEXTS, RARE_TEXTS)
def test_a_prompt_and_its_text_are_what_transformers_decodes_them_to(models, kind, prompt, more):
    loaded, theirs = models(kind)
    context, whole = theirs.encode(prompt), theirs.encode(prompt + more)
    ids = whole[len(context) :] if whole[: len(context)] == context else spelled(kind, more)
    text = written(loaded, prompt, ids).text
    before, after = theirs.batch_decode([context, context + ids], skip_special_tokens=True)
    assert text == more and before + text == after


@on_each_kind
@quick
@given(RARE_TEXTS, st.lists(RARE_TEXTS.filter(bool), min_size=1, max_size=1), st.booleans())
def test_a_stop_ends_the_text_where_lm_eval_cuts_it_and_at_once(models, kind, text, stops, thinks):
    loaded, _ = models(kind)
    whole = f"<think>{stops[0]}{text}</think>\n{text}" if thinks else text
    found = written(loaded, "sun", spelled(kind, whole), stop=stops)
    assert found.reply == postprocess_generated_text(whole, stops, "</think>" if thinks else None)
    assert len(found.tokens) <= len(spelled(kind, found.text + stops[0]))


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_text_that_is_cut_within_a_character_loses_only_that_one(models, kind):
    ids = spelled(kind, "語語🌊")
    assert written(models(kind)[0], "語", ids[:-1]).text.rstrip("\ufffd") == "語語"


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_reply_has_no_space_of_the_tokenizers_making(tmp_path, kind):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    loaded, ids = scripted(tmp_path, kind, template=template), spelled(kind, " a")
    assert [written(loaded, "sun", ids, chat=chat).text for chat in (True, False)] == ["a", " a"]
    assert written(loaded, "", ids).text == "a"


@pytest.mark.parametrize(
    ("prompt", "whole", "stop", "text", "reply"),
    [
        ("a", "<think>1\n2</think>\n\n7\n8", "\n", "<think>1\n2</think>\n\n7", "7"),
        ("a<think>\n", "1\n2</think>7\n8", "\n", "1\n2</think>7", "7"),
        ("a", "[THINK]1\n[/THINK]7", "\n", "[THINK]1\n[/THINK]7", "7"),
        ("a", "<think>1\n2", "\n", "<think>1\n2", ""),
        ("a", "<think>1</think>7", "</think>", "<think>1", ""),
        ("a", "1</think>7", "x", "1</think>7", "7"),
        ("a<think>\nSo", " 1\n2</think>7", "\n", " 1\n2</think>7", "7"),
        ("a", "<think></thinking>1\n</think>7", "\n", "<think></thinking>1\n</think>7", "7"),
        ("a", "7 Q <think>1</think>9", "x", "7 Q <think>1</think>9", "7 Q <think>1</think>9"),
        ("Use <think> tags.", "7\n8", "\n", "7", "7"),
    ],
)
def test_stops_act_on_the_reply(models, prompt, whole, stop, text, reply):
    found = written(models("byte-level")[0], prompt, spelled("byte-level", whole), stop=[stop])
    assert (found.text, found.reply) == (text, reply)


@on_each_kind
@quick
@given(TEXTS.filter(str.strip), RARE_TEXTS.filter(bool))
def test_a_choice_has_lm_evals_tokens_unless_those_lose_text(models, kind, context, choice):
    loaded, theirs = models(kind)
    harness = SimpleNamespace(backend="causal", tok_encode=theirs.encode)
    expected = TemplateLM._encode_pair(harness, context, choice)
    notes = collections.Counter()
    ours = HarnessModel(loaded, notes)._encode_pair(context, choice)
    whole = theirs.decode(theirs.encode(context + choice))
    assert ours[0] == expected[0] and theirs.decode(ours[0] + ours[1]) == whole
    is_spanned = expected[0] + expected[1] != theirs.encode(context + choice)
    assert notes[ENCODED_APART] == is_spanned and (is_spanned or ours == expected)


@on_each_kind
def test_a_choice_that_a_token_spans_is_scored_whole(models, kind):
    loaded, theirs = models(kind)
    assert len(theirs.encode("sunset")) == len(theirs.encode("sun"))
    HarnessModel(loaded, collections.Counter()).loglikelihood([request("sun", "set")])
    option = loaded.runtime.options[-1]
    assert option.tokens[~option.scored].tolist() == theirs.encode("sun")
    assert theirs.decode(option.tokens, skip_special_tokens=True) == "sunset"


@on_each_kind
@quick
@given(st.lists(TEXTS, min_size=6, max_size=9).map(" a".join))
def test_a_cut_keeps_the_bos_and_the_end_of_the_context(models, kind, text):
    (loaded, theirs), question = models(kind, 8), text.strip()
    ids, opening = theirs.encode(question), [] if kind == "byte-level" else [BOS]
    assume(len(ids) > 9)
    asked = Asked(question, ["a", "7 a"], 0, [], RowRecord.of({}, "here"))
    options = encode_question(asked, loaded.model.tokenizer, 8).options
    harness = HarnessModel(loaded, collections.Counter())
    harness.loglikelihood([request(question, " a")])
    harness.generate_until([request(question, {"until": [], "max_gen_toks": 3})])
    contexts = [one.tokens[~one.scored].tolist() for one in (*options, loaded.runtime.options[-1])]
    for context in (*contexts, loaded.runtime.prompts[-1]):
        assert context == opening + ids[len(opening) - len(context) :]
    assert (len(options[1].tokens), len(loaded.runtime.options[-1].tokens)) == (8, 9)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_bits_per_byte_counts_the_bytes_that_are_predicted(models, kind):
    (loaded, theirs), text, file = models(kind, 3), "🌊" * 6, io.BytesIO()
    score_texts(loaded, [text], 0.01, Sheet(file))
    tokens = theirs.convert_ids_to_tokens([*theirs.encode(text), theirs.eos_token_id])
    predicted = [token for at, token in enumerate(tokens) if at % 3 and token not in ("▁", "</s>")]
    row = json.loads(file.getvalue())
    assert row["bytes"] == len(predicted) < len(text.encode())
    assert row["scores"]["bits_per_byte"] * row["bytes"] == pytest.approx(
        row["scores"]["loss"] * row["tokens"] / math.log(2)
    )


NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize("content", ["{{ m.content }}", " {{ m.content | trim }}"])
@pytest.mark.parametrize("opening", ["", NO_SYSTEM])
def test_a_benchmarks_chat_is_rendered_as_the_harness_renders_it(tmp_path, opening, content):
    template = opening + f"{{% for m in messages %}}[{{{{ m.role }}}}]{content}</s>{{% endfor %}}"
    loaded, notes = scripted(tmp_path, "byte-level", template=template), collections.Counter()
    roles = {"system": "Be brief.", "user": "Sum?", "assistant": "It is "}
    turns = [{"role": role, "content": text} for role, text in roles.items()]
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        turns[bool(opening) :], tokenize=False, continue_final_message=True
    )
    assert HarnessModel(loaded, notes).apply_chat_template(turns, False) == theirs
    assert any("no system turn" in note for note in notes) == bool(opening)


def test_a_vocabulary_may_be_larger_or_smaller_than_its_model(tmp_path):
    size = backend_of("byte-level").get_vocab_size()
    padded = scripted(tmp_path / "padded", "byte-level", vocab_size=size + 8)
    assert written(padded, "a", [size + 3, *spelled("byte-level", "7")]).text == "7"
    short = scripted(tmp_path / "short", "byte-level")
    short.model.tokenizer.backend.add_special_tokens(["<image>"])
    with pytest.raises(
        InputError, match=r"<image>, which the tokenizer .* has and its model lacks"
    ):
        written(short, "a <image>", [])
    with pytest.raises(InputError, match="its model lacks"):
        HarnessModel(short, collections.Counter()).loglikelihood([request("<image>", " a")])
