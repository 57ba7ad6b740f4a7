"""The ways to a faster step on the torch engine, each held against the usual one."""

import itertools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import pinfold as pf
from pinfold.engines.engine import RankInfo, open_engine
from pinfold.engines.torch import language
from pinfold.engines.torch.attention import suits_flash
from pinfold.engines.torch.cpu_products import use_onednn_for_products
from pinfold.preflight import memory
from pinfold.spec.errors import PinfoldError
from support import tiny

USUAL = {"engine": "torch", "execution.compile": False, "model.mlp_width": 48}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.of_float8 = self.most_logits = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function is torch.ops.aten.mm.default
        self.of_float8 += function is torch.ops.aten._scaled_mm.default
        if function is torch.ops.aten._log_softmax.default:
            self.most_logits = max(self.most_logits, arguments[0].numel())
        return function(*arguments, **options or {})


@pytest.fixture
def train(tmp_path):
    tiny.write_data(tmp_path)

    def three_steps(changes):
        run = tiny.tiny_run(tmp_path).override(USUAL | {"train.z_loss": 0.01} | changes)
        with open_engine(run) as engine:
            engine.initialize()
            updates = engine.updates(tiny.prepared(run))
            rows = list(itertools.islice(updates, 2))
            with torch.compiler.set_stance("force_eager"), Products() as seen:
                rows.append(next(updates))
        return [row[name] for row in rows for name in ("train/loss", "train/grad_norm")], seen

    return three_steps


def test_each_level_of_recomputation_repeats_fewer_products(train):
    usual, everything = train({})
    counts = [everything.count]
    for changes in (
        {"execution.recompute": "mlp"},
        {"execution.recompute": "elementwise"},
        {"execution.gradient_checkpointing": False},
    ):
        values, seen = train(changes)
        assert values == pytest.approx(usual, rel=1e-5)
        counts.append(seen.count)
    assert counts[0] > counts[1] > counts[2] == counts[3]


def test_the_fused_loss_holds_a_block_of_logits(train, monkeypatch):
    monkeypatch.setattr(memory, "_FUSED_LOGITS", 10 * 32)
    (usual, plain), (ours, fused) = train({}), train({"execution.loss_kernel": "fused"})
    assert ours == pytest.approx(usual, rel=1e-5)
    assert fused.most_logits == 10 * 32 < plain.most_logits


def test_a_family_that_caps_its_logits_is_not_fused(train, monkeypatch):
    from pinfold.engines.torch import families

    def capped(*given, build=families.empty_model):
        model = build(*given)
        model.register_forward_hook(lambda *call: setattr(call[2], "logits", call[2].logits.tanh()))
        return model

    monkeypatch.setattr(families, "empty_model", capped)
    with pytest.raises(pf.InputError, match="cannot be fused"):
        train({"execution.loss_kernel": "fused"})


def test_float8_is_near_bfloat16_and_compiles_with_the_rest(train):
    usual, _ = train({"train.precision": "bfloat16"})
    fast = {"execution.recompute": "elementwise", "execution.loss_kernel": "fused"}
    ours, seen = train(fast | {"train.precision": "float8", "execution.compile": True})
    # Three products for each of the seven matrices of two layers.
    assert seen.of_float8 == 42
    assert ours == pytest.approx(usual, rel=0.1) and ours != pytest.approx(usual, rel=1e-4)


@pytest.mark.parametrize("has_bias", [False, True])
def test_large_products_go_to_onednn_and_are_right(has_bias):
    use_onednn_for_products()
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(160, 130, has_bias), torch.randn(2, 70, 160)

    def outputs_and_gradients(dtype):
        given = [inputs.to(dtype).requires_grad_(), *layer.to(dtype).parameters()]
        outputs = layer(given[0])
        return [outputs, *torch.autograd.grad(outputs.square().sum(), given)]

    with torch.profiler.profile() as profiler:
        ours = outputs_and_gradients(torch.float32)
    names = [event.name for event in profiler.events()]
    assert names.count("mkldnn::_linear_pointwise") == 3 * torch.backends.mkl.is_available()
    for found, exact in zip(ours, outputs_and_gradients(torch.float64), strict=True):
        assert (found - exact).abs().max() < 1e-5 * exact.abs().max()
    square = torch.randn(128, 128)
    into = torch.mm(square, square, out=torch.empty(128, 128))
    assert torch.equal(into, square @ square) and torch.mm(square, square, out=torch.empty(0)).any()
    assert torch.allclose(torch.addmm(square[0], square, square, alpha=0), square[0])


def test_packing_is_proved_once_for_one_model_and_one_harness(tmp_path, monkeypatch):
    monkeypatch.setenv("PINFOLD_CACHE", str(tmp_path))
    proofs, prove = [], language.why_not_packed
    monkeypatch.setattr(
        language, "why_not_packed", lambda *given: proofs.append(1) or prove(*given)
    )
    tiny.write_data(tmp_path)

    def first_loss_and_proofs(code, changes):
        run = tiny.tiny_run(tmp_path).override(USUAL | changes)
        with open_engine(run, RankInfo(code=code)) as engine:
            engine.initialize()
            return next(engine.updates(tiny.prepared(run)))["train/loss"], len(proofs)

    proved = first_loss_and_proofs("a", {})
    assert first_loss_and_proofs("a", {"optimizer.lr": 0.5}) == proved
    assert first_loss_and_proofs("a", {"model.layers": 1})[1] == 2
    assert first_loss_and_proofs("b", {})[1] == 3


def test_adamw_takes_the_runs_epsilon(train):
    """An epsilon that dwarfs every gradient gives the losses of a run that does not learn."""
    (usual, _), (damped, _) = train({}), train({"optimizer.eps": 1e9, "optimizer.weight_decay": 0})
    still, _ = train({"optimizer.lr": 1e-12})
    assert damped == pytest.approx(still, rel=1e-5) and damped != pytest.approx(usual, rel=1e-3)


def test_evaluating_leaves_the_weights_of_a_deep_rwkv_as_they_are(tmp_path):
    tiny.write_data(tmp_path)
    config = transformers.RwkvConfig(num_hidden_layers=7, hidden_size=16, vocab_size=32)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path / "rwkv")
    model = pf.pretrained(str(tmp_path / "rwkv"))
    run = tiny.tiny_run(tmp_path).override({"engine": "torch", "execution.compile": False})
    with open_engine(run := run.replace(model=model)) as engine:
        engine.initialize()
        next(engine.updates(data := tiny.prepared(run)))
        trained = engine.weights_sha256()
        engine.evaluate(data)
        assert engine.weights_sha256() == trained


@pytest.mark.parametrize("optimizer", [pf.AdamW(lr=0.01), pf.Muon(lr=0.01)], ids=["adamw", "muon"])
@pytest.mark.parametrize("factor", [torch.nan, 1e4], ids=["nonfinite", "outlier"])
def test_a_step_is_skipped_whole_with_no_wait_on_the_host(tmp_path, monkeypatch, optimizer, factor):
    tiny.write_data(tmp_path)
    run = tiny.tiny_run(tmp_path).override(USUAL).replace(optimizer=optimizer)
    run = run.override({"optimizer.skip_nonfinite": True, "optimizer.skip_outliers": 8})
    usual_loss, usual_update = language.LanguageEngine._loss, language.LanguageEngine._update

    def spoilt_loss(engine, *given):
        return {"loss": usual_loss(engine, *given)["loss"] * (factor if engine.step == 5 else 1)}

    def update_without_reading(*given):
        with monkeypatch.context() as patch:
            for method in ("item", "tolist", "__bool__", "__float__", "__int__", "__index__"):
                patch.setattr(torch.Tensor, method, lambda _: pytest.fail("The host waits."))
            return usual_update(*given)

    monkeypatch.setattr(language.LanguageEngine, "_loss", spoilt_loss)
    monkeypatch.setattr(language.LanguageEngine, "_update", update_without_reading)
    with open_engine(run) as engine:
        engine.initialize()
        skipped, states = [], []
        for row in itertools.islice(engine.updates(tiny.prepared(run)), 7):
            skipped.append(row["train/skipped"])
            kept = {part: engine._state()[part] for part in ("model", "optimizer")}
            states.append(torch.cat([tensor.flatten() for tensor in tree_leaves(kept)]))
    assert skipped == [0, 0, 0, 0, 0, 1, 0]
    assert torch.equal(states[4], states[5]) and not torch.equal(states[5], states[6])


def test_heads_that_the_fused_kernel_refuses_go_to_the_plain_one():
    sizes = [size for size in (12, 64, 256, 512) if suits_flash(torch.bfloat16, size, size, 0.0)]
    assert sizes == [64, 256] and not suits_flash(torch.bfloat16, 192, 128, 0.0)


def test_a_worker_keeps_attention_from_cudnn_and_needs_its_nodes_compiler(train, monkeypatch):
    torch.backends.cuda.enable_cudnn_sdp(True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(PinfoldError, match="needs no-such-compiler on "):
        train({"execution.compile": True})
    assert not torch.backends.cuda.cudnn_sdp_enabled()
