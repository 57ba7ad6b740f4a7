"""A step of reinforcement learning: sample, score, and update, once or several times."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from pinfold.data.batching.prepare import Prepared
from pinfold.data.batching.rows import batch_rows, spread_rows
from pinfold.nodes.train.spec.run import Run
from pinfold.objectives.arrays import Array
from pinfold.objectives.numpy_ops import NUMPY_OPS
from pinfold.objectives.rl.batches import SampledBatch, loss_weights
from pinfold.objectives.rl.episodes import Episode, Roller
from pinfold.objectives.rl.functions import Functions
from pinfold.objectives.rl.losses import SampledTokens, are_clipped, divergences
from pinfold.objectives.rl.objective import reward_metrics
from pinfold.objectives.rl.prompts import EncodedPrompt, Prompts, RunPrompter
from pinfold.objectives.rl.rewards import Group, Judge, advantages_of, total_reward
from pinfold.objectives.rl.spec import Rl
from pinfold.objectives.tokenwise import WEIGHTS, Learner, Predictions, Procedure, TokenBatch
from pinfold.spec.errors import InputError, PinfoldError, brief
from pinfold.spec.loading import load_function
from pinfold.spec.sampling import Sampling
from pinfold.spec.walking import settings_in_id
from pinfold.store.documents import digest
from pinfold.store.rollouts import RolloutRow, RolloutShelf

_LEAST_EVALUATED_SAMPLES = 1024
"""Validation takes a batch of prompts at a time, or enough of them for this many samples."""


class Reinforcing(Procedure):
    def __init__(self, run: Run, learner: Learner) -> None:
        super().__init__(run, learner)
        self._rl = rl = cast(Rl, run.rl)
        self.temperature = rl.temperature
        self._prompter, self._functions = RunPrompter(run), Functions(rl)
        self._roller = Roller(rl, self._prompter, self._functions, run.train.seed)
        self._judge = Judge(rl, self._prompter, self._functions, run.train.seed)
        self._loss: Callable[[SampledTokens], Array] = load_function(rl.calls["rl.loss"])
        self._unfinished: SampledBatch | None = None
        """The last batch, if it has steps left."""

    def take_step(self, step: int, data: Prepared) -> dict[str, float]:
        rl, number = self._rl, (step - 1) // self._rl.updates
        key = self._batch_key(number, data)
        batch = self._unfinished if self._unfinished and self._unfinished.key == key else None
        is_new = batch is None
        batch = batch or self._new_batch(step, number, key, data)
        observed = self.learner.add_gradient(batch.tokens)
        if is_new:
            batch = self._with_old_log_probs(step, batch, observed.log_probs)
        self._unfinished = batch if step % rl.updates else None
        tokens = self._on_host(batch.tokens, observed.log_probs)
        metrics = batch.metrics | {
            "train/entropy": float(observed.entropies.mean(dtype=np.float64)),
            "train/clipped": float(are_clipped(tokens, rl.loss.function).mean()),
        }
        if rl.has_reference:
            metrics["train/kl"] = _divergence(tokens.log_probs, tokens.reference_log_probs)
        return metrics | self.learner.update(step)

    def token_losses(self, predictions: Predictions) -> Array:
        tokens = self._sampled_tokens(predictions)
        losses = self._loss(tokens)
        if (shape := getattr(losses, "shape", None)) != tokens.log_probs.shape:
            returned = brief(losses) if shape is None else f"an array of the shape {tuple(shape)}"
            raise InputError(
                f"The loss {self._rl.loss.function} returned {returned}. Return one loss for each "
                "token, in the shape of tokens.log_probs, and leave their mean to rl.average."
            )
        if not self._rl.kl:
            return losses
        # The ratio gives the term the gradient of the divergence itself, as in TRL.
        estimates = divergences(tokens.log_probs, tokens.reference_log_probs, tokens.ops)
        return losses + self._rl.kl * estimates * tokens.ops.exp(tokens.log_ratios)

    def validate(self, data: Prepared) -> dict[str, float]:
        if not (prompts := cast(Prompts | None, data.questions.get("validation"))):
            return {}
        size = max(self.run.train.batch_size, _LEAST_EVALUATED_SAMPLES // self._rl.group_size)
        groups: list[Group] = []
        by_token: dict[str, list[Any]] = {}
        for rows in itertools.batched(spread_rows(prompts.rows, self.run.train.eval_rows), size):
            # Places below zero are apart from training's, and the same at every evaluation.
            sampled = self._sample(prompts.encoded(rows), [-1 - row for row in rows])
            batch, groups = self._scored_batch(sampled), groups + sampled
            columns = dict(batch.columns)
            if self._rl.has_reference:
                columns["policy"] = self.learner.log_probs_of(batch, by_reference=False)
            for name, column in columns.items():
                by_token.setdefault(name, []).append(column)
        columns = {name: np.concatenate(parts) for name, parts in by_token.items()}
        metrics = self._metrics_of(groups, columns)
        if self._rl.has_reference:
            metrics["kl"] = _divergence(columns["policy"], columns["reference"])
        return {f"eval/{name}": value for name, value in metrics.items()}

    def saved(self) -> bytes | None:
        return self._unfinished.to_bytes() if self._unfinished else None

    def restore(self, saved: bytes) -> None:
        self._unfinished = SampledBatch.from_bytes(saved)

    def close(self) -> None:
        self._functions.close()

    def _batch_key(self, number: int, data: Prepared) -> str:
        """Return a digest of what decides a batch, beside the weights.

        A run that goes on from another's state takes that run's batch only if this is the same.
        """
        paths = ("train.batch_size", "train.seed", "train.seq_len", "data.seed")
        settings = list(map(self.run.get, (*paths, "data.chat_template", "distill.weight")))
        inputs = {name: value for name, value in data.inputs.items() if name != "init"}
        return digest([number, settings_in_id(Rl, self._rl.to_dict()), settings, inputs])

    def _new_batch(self, step: int, number: int, key: str, data: Prepared) -> SampledBatch:
        run, rl, prompts = self.run, self._rl, cast(Prompts, data.questions["train"])
        size = run.train.batch_size
        rows = batch_rows(prompts.rows, size, run.data.seed or 0, number)
        groups = self._sample(prompts.encoded(rows), range(number * size, (number + 1) * size))
        batch, episodes = self._scored_batch(groups), list(itertools.chain(*groups))
        advantages = np.concatenate([part for group in groups for part in advantages_of(group, rl)])
        if run.distill:
            advantages += run.distill.weight * (batch.columns["teacher"] - batch.columns["sampler"])
        columns = {
            **batch.columns,
            WEIGHTS: loss_weights(episodes, rl),
            "advantages": advantages,
            "old": np.zeros_like(advantages),
            "is_reused": np.zeros_like(advantages),
        }
        batch = TokenBatch(batch.sequences, {n: c.astype(np.float32) for n, c in columns.items()})
        if self.learner.folder and self.learner.rank == 0:
            batches = -(-run.train.total_steps // rl.updates)
            shelf = RolloutShelf(self.learner.folder)
            allowed = shelf.allowance(
                number, batches, rl.stored_mib, run.train.seq_len * rl.group_size
            )
            shelf.write(step, self._rows(step, episodes, batch), allowed)
        metrics = {f"train/{n}": value for n, value in self._metrics_of(groups, columns).items()}
        metrics["tokens"] = sum(len(sequence.tokens) for sequence in batch.sequences)
        return SampledBatch(key, batch, metrics)

    def _sample(self, prompts: Sequence[EncodedPrompt], places: Sequence[int]) -> list[Group]:
        """Return a scored group for each prompt. The ranks take turns at the prompts."""
        rl, learner = self._rl, self.learner
        groups = [
            [Episode(prompt, place * rl.group_size + member) for member in range(rl.group_size)]
            for prompt, place in zip(prompts, places, strict=True)
        ]
        own = groups[learner.rank :: learner.ranks]
        sampling = Sampling(
            temperature=rl.temperature, stop=rl.stop, seed=self.run.train.seed, log_probs=True
        )
        with learner.writing(self._prompter, sampling) as write:
            self._roller.roll_out(list(itertools.chain(*own)), write)
        for group in own:
            self._judge.score(group)
        for rank, scored in enumerate(learner.gather(own)):
            groups[rank :: learner.ranks] = scored
        return list(groups)

    def _scored_batch(self, groups: Sequence[Group]) -> TokenBatch:
        """Return the episodes with the sampler's, reference's and teacher's log-probabilities."""
        learner, episodes = self.learner, list(itertools.chain(*groups))
        sampler = np.concatenate([episode.log_probs for episode in episodes]).astype(np.float32)
        batch = TokenBatch([episode.sequence() for episode in episodes], {})
        columns = {"sampler": sampler}
        if self._rl.has_reference:
            columns["reference"] = learner.log_probs_of(batch, by_reference=True)
        if self.run.distill:
            own = np.array_split(np.arange(len(episodes)), learner.ranks)[learner.rank]
            scores = learner.teacher.log_probs([batch.sequences[number] for number in own.tolist()])
            columns["teacher"] = np.concatenate(learner.gather(scores))
        return TokenBatch(batch.sequences, columns)

    def _with_old_log_probs(self, step: int, batch: SampledBatch, log_probs: Any) -> SampledBatch:
        """Keep the trainer's first view of a batch, unless that is far from the sampler's."""
        columns, limit = batch.tokens.columns, self._rl.max_gap
        gap = float(np.abs(log_probs - columns["sampler"]).mean(dtype=np.float64))
        if limit and gap > limit:
            raise PinfoldError(
                f"At step {step}, the sampler's and the trainer's log-probabilities are {gap:.3g} "
                "apart on average, so the two do not compute the same model. The step was not "
                "taken. Try train.precision=float32 or another execution.mesh. To go on "
                f"regardless, raise rl.max_gap from {limit:g}."
            )
        kept = {**columns, "old": log_probs, "is_reused": np.ones_like(log_probs)}
        return dataclasses.replace(
            batch,
            tokens=TokenBatch(batch.tokens.sequences, kept),
            metrics=batch.metrics | {"train/sampler_gap": gap},
        )

    def _sampled_tokens(self, predictions: Predictions) -> SampledTokens:
        columns, ops, variant = predictions.columns, predictions.ops, self._rl.variant
        # In a batch's first step the weights are those that drew it, so no further pass is needed.
        current = ops.stop_gradient(predictions.log_probs)
        return SampledTokens(
            log_probs=predictions.log_probs,
            old_log_probs=ops.where(columns["is_reused"] > 0, columns["old"], current),
            sampler_log_probs=columns["sampler"],
            reference_log_probs=columns.get("reference"),
            advantages=columns["advantages"],
            clip=variant.clip,
            clip_high=variant.clip_high,
            sample_mean=predictions.sample_mean,
            ops=ops,
        )

    def _on_host(self, batch: TokenBatch, log_probs: Any) -> SampledTokens:
        def sample_mean(values: Any) -> Any:
            sums = np.add.reduceat(values, batch.lengths.cumsum() - batch.lengths)
            return np.repeat(sums / batch.lengths, batch.lengths)

        predictions = Predictions(log_probs, None, batch.columns, sample_mean, NUMPY_OPS)
        return self._sampled_tokens(predictions)

    def _metrics_of(self, groups: Sequence[Group], columns: dict[str, Any]) -> dict[str, float]:
        rl, episodes, mean = self._rl, list(itertools.chain(*groups)), statistics.fmean
        metrics = {
            "length": mean(len(episode.own_tokens) for episode in episodes),
            "cut": mean(episode.is_cut for episode in episodes),
        }
        if rl.named_rewards:
            totals = [[total_reward(episode, rl) for episode in group] for group in groups]
            metrics["reward"] = mean(itertools.chain(*totals))
            metrics["equal_groups"] = mean(len(set(group)) == 1 for group in totals)
        for setting, name in reward_metrics(rl).items():
            metrics[name] = mean(episode.rewards[setting] for episode in episodes)
        if "teacher" in columns:
            differences = columns["sampler"] - columns["teacher"]
            metrics["teacher_kl"] = float(differences.mean(dtype=np.float64))
        return metrics

    def _rows(
        self, step: int, episodes: Sequence[Episode], batch: TokenBatch
    ) -> Iterator[RolloutRow]:
        rl, decode = self._rl, self._prompter.detokenizer.decode
        for number, episode in enumerate(episodes):
            sequence, rows = batch.sequences[number], batch.rows_of([number])
            whole = sequence.tokens[len(episode.prompt.tokens) :].tolist()
            yield {
                "step": step,
                "group": number // rl.group_size,
                "row": episode.prompt.number,
                "prompt": episode.prompt.text,
                "text": episode.turns[-1].text,
                "transcript": decode(whole) if episode.answers else None,
                "tokens": episode.own_tokens,
                "turns": len(episode.turns),
                "is_cut": episode.is_cut,
                "reward": total_reward(episode, rl),
                "rewards": {n: episode.rewards[f"rl.rewards.{n}"] for n in rl.rewards or ()},
                "advantage": float(batch.columns["advantages"][rows].mean()),
            }


def _divergence(log_probs: Any, reference_log_probs: Any) -> float:
    wide = (np.asarray(values, np.float64) for values in (log_probs, reference_log_probs))
    with np.errstate(all="ignore"):
        return float(divergences(next(wide), next(wide), NUMPY_OPS).mean())
