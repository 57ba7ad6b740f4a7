"""An engine that starts at once, for tests of the policy around engines.

It trains a real transformer, with Adam. Its layers stay at zero, so each token predicts the next
through the output head alone, which is enough for the tests' language and for a verified export.
"""

import contextlib
import hashlib
import tempfile
from pathlib import Path

import numpy as np

from pinfold.data.batching.rows import Order, read_rows, spread_rows
from pinfold.data.sources.inputs import Input
from pinfold.engines.engine import Pending
from pinfold.inference.choosing import extend
from pinfold.inference.runtime import OptionScore
from pinfold.models.export.reference import reference_logits
from pinfold.models.export.verify import checked_places
from pinfold.store.location import Location

_STATE = ("embeddings", "head", "mean", "square", "step")


@contextlib.contextmanager
def open_numpy(run, rank_info):
    with np.errstate(all="ignore"):
        yield NumpyEngine(run, rank_info)


class NumpyEngine:
    def __init__(self, run, rank_info):
        assert not (run.dpo or run.model.weights or run.model.tie_embeddings), "use a real engine"
        self.run, self.rank_info = run, rank_info

    def describe(self):
        placement = self.rank_info.placement
        hardware = {"platform": "cpu", "devices": placement.ranks, "peak_flops": 1e9}
        microbatch = self.run.execution.microbatch or self.run.train.batch_size
        return {"hardware": hardware, "microbatch": microbatch}

    def initialize(self):
        shape = (self.run.model.vocab_size, self.run.model.width)
        self.embeddings = np.random.default_rng(self.run.train.seed).normal(size=shape).astype("f4")
        self.head, self.mean, self.square = np.zeros((3, *shape), "f4")
        self.step = 0

    def load(self, source, what):
        self.initialize()
        for name in _STATE if what == "state" else _STATE[:2]:
            with (Location.parse(source) / f"d/{name}.npy").open() as file:
                setattr(self, name, np.load(file))
        self.step = int(self.step)

    def save(self, target):
        state = {name: np.array(getattr(self, name)) for name in _STATE}

        def write():
            with (Location.parse(target) / "d").adding() as folder:
                for name, array in state.items():
                    np.save(Path(folder, name), array)

        return write if self.rank_info.rank == 0 else lambda: None

    def saved_sha256(self, source):
        other = NumpyEngine(self.run, self.rank_info)
        other.load(source, "weights")
        return other.weights_sha256()

    def weights_sha256(self):
        return hashlib.sha256(self.embeddings.tobytes() + self.head.tobytes()).hexdigest()

    def updates(self, data):
        order = Order(self.run, {split: rows.rows for split, rows in data.packed.items()})
        size = self.run.train.batch_size
        while True:
            places = map(order.at, range(self.step * size, (self.step + 1) * size))
            loss, gradient = self._loss([read_rows(data.packed[s], [n], 0)[0] for s, n in places])
            yield Pending(self._apply(loss, gradient).copy)

    def _apply(self, loss, gradient):
        adam = self.run.optimizer
        self.step += 1
        self.mean += (1 - adam.beta1) * (gradient - self.mean)
        self.square += (1 - adam.beta2) * (gradient**2 - self.square)
        spread = np.sqrt(self.square / (1 - adam.beta2**self.step)) + adam.eps
        update = self.mean / (1 - adam.beta1**self.step) / spread
        lr = self.run.lr_at(self.step)
        self.head -= np.float32(lr) * (update + adam.weight_decay * self.head)
        norm = float(np.linalg.norm(gradient))
        return {"train/loss": loss, "train/grad_norm": norm, "train/lr": lr}

    def evaluate(self, data):
        packing = data.packed["validation"]
        rows = read_rows(packing, spread_rows(packing.rows, self.run.train.eval_rows), 0)
        return {"eval/loss": self._loss(rows)[0]}

    def probe(self, data):
        return {}

    def profiling(self, folder):
        return contextlib.nullcontext()

    def hugging_face_weights(self):
        model, size = self.run.model, self.run.model.effective_head_size
        queries, keys = model.heads * size, model.effective_kv_heads * size
        layer = {
            "input_layernorm": model.width,
            "post_attention_layernorm": model.width,
            "self_attn.q_norm": size,
            "self_attn.k_norm": size,
            "self_attn.q_proj": (queries, model.width),
            "self_attn.k_proj": (keys, model.width),
            "self_attn.v_proj": (keys, model.width),
            "self_attn.o_proj": (model.width, queries),
            "mlp.gate_proj": (model.mlp_width, model.width),
            "mlp.up_proj": (model.mlp_width, model.width),
            "mlp.down_proj": (model.width, model.mlp_width),
        }
        return {
            "model.embed_tokens.weight": self.embeddings,
            "model.norm.weight": np.ones(model.width),
            "lm_head.weight": self.head,
        } | {
            f"model.layers.{number}.{name}.weight": np.zeros(shape)
            for number in range(model.layers)
            for name, shape in layer.items()
        }

    def logits(self, tokens):
        return self._hidden(tokens[checked_places(len(tokens))]) @ self.head.T

    def _hidden(self, tokens):
        x = self.embeddings[tokens]
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.run.model.norm_eps)

    def _loss(self, rows):
        """The mean over all targets, and its gradient for the head."""
        tokens = np.concatenate([row.tokens[row.targets()] for row in rows])
        targets = np.concatenate([np.roll(row.tokens, -1)[row.targets()] for row in rows])
        logits = self._hidden(tokens) @ self.head.T
        logits -= logits.max(-1, keepdims=True)
        log_shares = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        errors = np.exp(log_shares)
        errors[np.arange(len(targets)), targets] -= 1
        loss = -log_shares[np.arange(len(targets)), targets].mean()
        return float(loss), errors.T @ self._hidden(tokens) / len(targets)


class NumpyRuntime:
    """Scores and samples any export, by the forward pass that verifies exports."""

    def __init__(self, model):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Input(model.path).copy_to(Path(self.scratch.name, "model"), as_links=False)

    def score(self, options):
        found = []
        for option in options:
            logits = reference_logits(self.folder, option.tokens[:-1])[option.scored[1:]]
            chosen = logits[np.arange(len(logits)), option.tokens[option.scored]]
            log_probs = chosen - np.logaddexp.reduce(logits, 1)
            found.append(OptionScore(log_probs.tolist(), bool((chosen == logits.max(1)).all())))
        return found

    def write(self, drafts):
        for draft in drafts:
            while not draft.is_done:
                tokens = np.array(draft.prompt + draft.written)
                extend([draft], reference_logits(self.folder, tokens)[-1:].astype("f4"))
            yield draft

    def close(self):
        self.scratch.cleanup()
