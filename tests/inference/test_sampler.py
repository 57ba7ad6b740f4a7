"""What `Sampler` takes and refuses, and constraints, on runtimes that need no framework."""

import json
import re

import numpy as np
import pytest

import pinfold as pf
from pinfold.inference.choosing import extend
from pinfold.sampling import Sampler
from pinfold.spec.errors import InputError
from support import chat, sampling
from support.vocabularies import write_model

ON_NUMPY = "support.numpy_engine:NumpyRuntime"
SCHEMA = {
    "type": "object",
    "properties": {"z": {"enum": ["sun", "日本"]}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
    "additionalProperties": False,
}


class UniformRuntime:
    def __init__(self, model):
        self._logits = np.zeros((1, model.vocab_size), "f4")

    def write(self, drafts):
        for draft in drafts:
            while not draft.is_done:
                extend([draft], self._logits)
            yield draft


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return sampling.random_export(tmp_path_factory.mktemp("random"), "qwen3")


@pytest.fixture
def sampler(model):
    return Sampler(model, engine=ON_NUMPY, chat_template=chat.TEMPLATE)


def uniform(folder, kind="byte-level"):
    return Sampler(write_model(folder, kind), engine=f"{__name__}:UniformRuntime")


def test_text_and_ids_in_any_container_give_the_same(sampler):
    ids = sampler.tokenizer.encode("w1 w2 w3").ids
    forms = ["w1 w2 w3", ids, tuple(ids), np.array(ids), list(np.array(ids))]
    rows = [{"prompt": ids}, {"Input_IDs": ids}, {"prompt_ids": json.dumps(ids)}]
    first, *others = (sampler.sample([form], max_tokens=4, temperature=1) for form in forms + rows)
    assert all(other == first for other in others) and first[0].log_probs
    first, *others = sampler.score(forms)
    assert all(other == first for other in others) and len(first.log_probs) == len(ids) - 1
    assert sampler.score([[5]])[0].log_probs == sampler.score([]) == sampler.sample([]) == []


def test_a_chat_is_scored_with_its_reply(tmp_path):
    sampler = Sampler(
        write_model(tmp_path, "byte-level"), engine="support.vocabularies:ScriptedRuntime"
    )
    turns = [{"role": "user", "content": "sun"}, {"role": "assistant", "content": "set"}]
    text = sampler.tokenizer.decode(sampler.score([turns])[0].tokens, skip_special_tokens=False)
    assert text == "<|start|>user\nsun<|end|>\n<|start|>assistant\nset<|end|>\n"


def test_a_vanishing_temperature_is_greedy_and_ids_are_never_a_chat(sampler):
    usual = sampler.sample([[5, 6]], max_tokens=4)
    assert sampler.sample([[5, 6]], max_tokens=4, temperature=1e-50, chat=True) == usual


def test_a_repeated_prompt_goes_on_with_the_next_indices(sampler):
    drawing = {"max_tokens": 6, "temperature": 2}
    four = sampler.sample(["w1"], count=4, **drawing)
    assert sampler.sample(["w1", "w1"], count=2, **drawing) == four
    assert len({one.text for one in four}) == 4


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda s: s.sample([3, 4]), "Put this one in brackets"),
        (lambda s: s.score(np.array([3, 4])), "Put this one in brackets"),
        (lambda s: s.score("w1"), "Put this one in brackets"),
        (lambda s: s.sample([[3, 32]]), "Prompt 1: its token ids go from 3 to 32"),
        (lambda s: s.score([[3], [3, -100]]), "Text 2: its token ids go from -100 to 3"),
        (lambda s: s.sample([[3, 4.5]]), "token ids must be a list of whole numbers"),
        (lambda s: s.sample([[3] * 256]), "leaves no room in a context of 256"),
        (lambda s: s.score([[3] * 257]), "it has 257 tokens. Give from 1 to 256"),
        (lambda s: s.score([[]]), "give text, or a list of token ids"),
        (lambda s: s.score([[3]], layers=[3]), "There is no layer 3"),
        (lambda s: s.sample([[3]], process=3), "process must be a function"),
        (lambda s: s.sample([[3]], regex="w1"), "needs a tokenizer that covers every byte"),
        (lambda s: s.sample([[3]], regex="(a"), "The regex '.a' cannot be used"),
        (lambda s: s.sample([[3]], json_schema="{"), "The json_schema '.' cannot be used"),
        (lambda s: s.sample([[3]], regex="a", json_schema={}), "Keep one"),
        (lambda s: s.sample(None), "sample takes a list of prompts"),
        (lambda s: s.sample([[]]), "the prompt must be text or a list of turns"),
        (lambda s: Sampler("any", dtype="float16"), "dtype"),
        (lambda s: Sampler("any", seq_len=0), "seq_len"),
        (lambda s: Sampler("run/checkpoints/step-4"), "Give the run's hf-step-4 folder"),
    ],
)
def test_what_it_refuses(sampler, use, message):
    with pytest.raises(InputError, match=message):
        use(sampler)


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_a_model_that_knows_nothing_keeps_to_its_constraint(tmp_path, kind):
    sampler, drawing = uniform(tmp_path, kind), {"temperature": 1, "count": 20}
    pattern = r"(sun|語)-[0-9]{2,4}"
    for chat_flag in (False, True):
        samples = sampler.sample(["is"], regex=pattern, chat=chat_flag, **drawing)
        assert all(re.fullmatch(pattern, one.text) and one.stopped for one in samples)
    assert len({one.text for one in samples}) > 15
    size = sampler.tokenizer.get_vocab_size()
    assert samples[0].log_probs[0] == pytest.approx(-np.log(size))
    objects = [
        json.loads(one.text) for one in sampler.sample(["is"], json_schema=SCHEMA, **drawing)
    ]
    assert {tuple(one.items()) for one in objects} == {
        (("z", word), ("a", truth)) for word in ("sun", "日本") for truth in (True, False)
    }


def test_the_order_of_a_schemas_properties_is_in_the_id():
    backwards = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}
    first, second = (pf.Samples(prompts=["a"], json_schema=one) for one in (SCHEMA, backwards))
    assert first.to_dict() != second.to_dict()


def test_a_runs_adapter_gives_its_merged_export(tmp_path):
    merged = sampling.random_export(tmp_path, "qwen3", {"lora": pf.Lora(rank=2, alpha=1)})

    def scores(model, **more):
        return Sampler(model, engine=ON_NUMPY, **more).score([sampling.OPENING[:9]])[0].log_probs

    adapted = scores(merged / "base", adapter=merged / "adapter")
    assert adapted == pytest.approx(scores(merged), abs=1e-5) != scores(merged / "base")
    other = sampling.random_export(tmp_path / "other", "qwen3", {"model.width": 64})
    with pytest.raises(InputError, match="fits no weight of"):
        scores(other, adapter=merged / "adapter")
    config = json.loads((file := merged / "adapter/adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"use_dora": True}))
    with pytest.raises(InputError, match="it has use_dora"):
        scores(merged / "base", adapter=merged / "adapter")
