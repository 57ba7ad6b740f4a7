import json

import pytest

from pinfold.data.chat.formatting import Chat
from pinfold.data.tokens.tokenizer import Tokenizer
from support import ROOT
from support.launching import AS_USERS_RUN, curve, on_this_harness, sets


@pytest.fixture(scope="module")
def exp(tmp_path_factory):
    return on_this_harness("exp4634", tmp_path_factory.mktemp("dpo") / "exp4634")


def test_the_full_scale_is_the_published_sweep_and_says_what_it_lacks(exp):
    runs = exp("plan", "--scale", "full").runs
    lora = [run for run in runs if "lora" in run["name"]]
    assert len({run["id"] for run in lora}) == 18 and len({run["recipe"] for run in lora}) == 9
    sizes = {(run["steps"], run["parameters"], run["trained_parameters"]) for run in lora}
    assert sizes == {(1700, 8_030_261_248, 167_772_160)}
    assert sorted(run["steps"] for run in runs if run not in lora) == [850] * 12 + [1700] * 3
    assert "are private. Pass --data PATH" in exp("--scale", "full", code=2).err
    assert "Only some of" in exp("plan", "--scale", "full", *sets({"dpo.lora.rank": 8}), code=2).err
    own = exp("plan", "--scale", "full", "--data", "data/train.jsonl").runs[0]
    assert own["steps"] == 3 and "private" not in str(own["problems"])


def test_halving_the_batch_doubles_the_steps(exp):
    plans = (
        exp("plan", "--scale", "smoke", "--set", f"train.batch_size={n}").runs[0] for n in (8, 4)
    )
    assert [run["steps"] for run in plans] == [18, 36]


@pytest.mark.engine
def test_the_real_chat_model_starts_at_ln_2_and_its_tokens_are_those_of_transformers(exp):
    from transformers import AutoTokenizer

    few = {"train.steps": 1, "train.eval_rows": 2, "train.batch_size": 2, "train.seq_len": 80}
    run = exp("--only", "*lr1e-3*", *sets(few), env=AS_USERS_RUN).run
    before, first = curve(run["path"])
    assert [before["eval/loss"], first["train/loss"]] == pytest.approx([0.693147] * 2, abs=1e-5)
    assert before["eval/dpo_accuracy"] == 0 and first["eval/loss"] != before["eval/loss"]

    export = run["exports"]["hf"]["path"]
    chat, theirs = Chat(Tokenizer.load(export)), AutoTokenizer.from_pretrained(export)
    longer = []
    for line in (ROOT / "experiments/exp4634/data/validation.jsonl").read_text().splitlines():
        row = json.loads(line)
        prompt = [{"role": "user", "content": row["prompt"]}]
        sides = [[{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")]
        chosen, rejected = (chat.encode(prompt, side) for side in sides)
        assert theirs.decode(chosen.tokens[chosen.scored]) == row["chosen"] + "<|im_end|>"
        assert (
            chosen.tokens.tolist()
            == theirs.apply_chat_template(prompt + sides[0])["input_ids"][:-1]
        )
        longer.append(len(chosen.tokens) - len(rejected.tokens))
    # Neither "longer wins" nor "shorter wins" beats a coin by much.
    assert abs(sum(n > 0 for n in longer) - sum(n < 0 for n in longer)) <= 4
