"""Four real ranks, in every layout, held against one process."""

import pytest
import torch
import transformers

import pinfold as pf
from support import chat, tiny
from support.torch_ranks import on_ranks, outcome

LAYOUTS = [(4, 1, 1), (1, 4, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2), (1, 1, 4)]
FSDP, COPIED_FSDP, SPLIT = (1, 4, 1), (2, 2, 1), (1, 2, 2)
CASES = [(name, layout) for name in ("text", "sft", "dpo-lora") for layout in LAYOUTS] + [
    *(("dpo", layout) for layout in (COPIED_FSDP, SPLIT)),
    *((name, SPLIT) for name in ("qwen2", "olmo3", "phi3", "mixtral", "biases", "simpo")),
    *((name, SPLIT) for name in ("muon", "term", "recomputed", "bfloat16", "skipping")),
    *((name, COPIED_FSDP) for name in ("gpt2", "term", "bfloat16", "buffers", "experts")),
]
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "vocab_size": 32, "initializer_range": 0.1}
SIZES |= {"num_attention_heads": 4, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
ON_TORCH = {"engine": "torch", "execution.compile": False, "schedule.warmup": 0}
ON_TORCH |= {"train.batch_size": 8, "train.eval_rows": 5}


def pretrained(folder, family, **config):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **SIZES | config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(tensor, std=0.1)
    model.to(torch.bfloat16).save_pretrained(folder / family)
    return pf.pretrained(str(folder / family))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    tiny.write_data(folder := tmp_path_factory.mktemp("layouts"))
    # 33 rows of embeddings divide among no number of ranks.
    own = ON_TORCH | {"model.kv_heads": 4, "model.vocab_size": 33}
    text, sft, dpo = (
        make(folder).override(own) for make in (tiny.tiny_run, chat.sft_run, chat.dpo_run)
    )
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    families = {
        "qwen2": pretrained(folder, "qwen2", **LLAMA, tie_word_embeddings=True),
        "olmo3": pretrained(folder, "olmo3", **LLAMA),
        "phi3": pretrained(folder, "phi3", **LLAMA),
        "mixtral": pretrained(folder, "mixtral", **LLAMA, num_local_experts=4),
        "biases": pretrained(folder, "llama", **LLAMA, attention_bias=True, mlp_bias=True),
        "gpt2": pretrained(folder, "gpt2", **no_dropout),
    }
    xglm = pretrained(folder, "xglm", ffn_dim=48, dropout=0.0, attention_dropout=0.0)
    fast = {"execution.recompute": "elementwise", "execution.loss_kernel": "fused"}
    skipping = {"optimizer.skip_nonfinite": True, "optimizer.skip_outliers": 8}
    # The experts' auxiliary loss is taken over each microbatch.
    in_pairs = sft.override({"execution.microbatch": 2})
    return {name: in_pairs.replace(model=model) for name, model in families.items()} | {
        "text": text.override({"execution.microbatch": 1}),
        "sft": sft,
        "dpo": dpo.override({"dpo.lora": None}),
        "dpo-lora": dpo,
        "simpo": dpo.override({"dpo.lora": None, "dpo.loss": "simpo"}),
        "muon": text.replace(optimizer=pf.Muon(lr=0.01)).override(skipping),
        "skipping": text.override(skipping),
        "term": text.replace(loss=pf.Loss(function="terms:penalty")),
        "recomputed": text.override(
            fast | {"execution.reduce_once": True, "execution.microbatch": 2}
        ),
        # XGLM adds a table of positions that is a buffer, and so stays in float32.
        "buffers": sft.override({"model": xglm, "train.precision": "bfloat16"}),
        "experts": in_pairs.override({"model": families["mixtral"], "train.precision": "bfloat16"}),
        "bfloat16": text.override({"train.precision": "bfloat16"}),
    }


def laid_out(run, layout):
    axes = zip(("data", "fsdp", "tensor"), layout, strict=True)
    return run.override({f"execution.mesh.{axis}": size for axis, size in axes})


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def alone(runs, checkpoints):
    return {name: outcome(run, save=str(checkpoints / name)) for name, run in runs.items()}


@pytest.fixture(scope="module")
def spread(runs, alone, checkpoints, tmp_path_factory):
    cases = {(name, layout): {"run": laid_out(runs[name], layout)} for name, layout in CASES}
    compiled = cases["recomputed", SPLIT]["run"].override({"execution.compile": True})
    cases["recomputed", SPLIT]["run"] = compiled
    cases["text", SPLIT]["save"] = str(checkpoints / "split")
    cases["split, then sharded"] = cases["text", FSDP] | {"load": str(checkpoints / "split")}
    cases["whole, then split"] = cases["text", SPLIT] | {"load": str(checkpoints / "text")}
    del cases["whole, then split"]["save"]
    return on_ranks(4, cases, tmp_path_factory.mktemp("ranks"))


def assert_alike(found, wanted, rounding=1e-4):
    assert "error" not in found, found["error"]
    assert found["first"] == wanted["first"]
    assert found["metrics"] == pytest.approx(wanted["metrics"], rel=rounding, abs=rounding)
    assert found["logits"] == pytest.approx(wanted["logits"], abs=10 * rounding)


@pytest.mark.parametrize(("name", "layout"), CASES, ids=str)
def test_a_layout_gives_the_weights_and_losses_of_one_process(name, layout, spread, alone):
    # Muon orthogonalizes in bfloat16.
    rounding = 0.02 if name in ("bfloat16", "buffers", "experts", "muon") else 1e-4
    assert_alike(spread[name, layout], alone[name], rounding)


def test_a_rank_holds_only_its_share(spread):
    shares = {layout: spread["text", layout]["share"] for layout in LAYOUTS}
    assert shares[4, 1, 1] == 1 and shares[FSDP] < 0.26 and shares[COPIED_FSDP] < 0.51
    # Tensor parallelism leaves the embeddings and the head whole.
    assert shares[SPLIT] < 0.3 and shares[2, 1, 2] < 0.57 and shares[1, 1, 4] < 0.35


def test_fsdp_narrows_the_weights_itself_or_else_autocast_keeps_no_copy_of_them(spread):
    found = [
        spread[name, COPIED_FSDP]["autocast and its cache"] for name in ("bfloat16", "buffers")
    ]
    assert found == [(False, False), (True, False)]


def test_a_checkpoint_resumes_under_another_layout(spread, runs, checkpoints):
    wanted = outcome(runs["text"], load=str(checkpoints / "text"))
    assert_alike(spread["split, then sharded"], wanted)
    assert_alike(spread["whole, then split"], wanted)
    assert_alike(outcome(runs["text"], load=str(checkpoints / "split")), wanted)
