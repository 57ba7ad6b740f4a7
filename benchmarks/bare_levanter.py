"""Levanter's own `train_lm` on a planned run, with nothing of pinfold's around it.

Takes the run's spec as a file, and a folder. Prints the time at which each step ended.
"""

import dataclasses
import json
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import jmp
from levanter.checkpoint import CheckpointerConfig
from levanter.data.text.datasets import DatasetComponent, LmDataConfig, UrlDatasetSourceConfig
from levanter.data.text.formats import TextLmDatasetFormat
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.tracker import NoopConfig, NoopTracker
from levanter.trainer import TrainerConfig

from pinfold import Run
from pinfold.engines.levanter.config import adam_config, model_config

step_ends: dict[int, float] = {}


class _Clock(NoopTracker):
    def log(self, metrics: Mapping[str, Any], *, step: int, commit: bool | None = None) -> None:
        if "train/loss" in metrics:
            step_ends.setdefault(step, time.perf_counter())


class _ClockConfig(NoopConfig):
    def init(self, run_id: str | None) -> _Clock:
        return _Clock()


def data_config(run: Run, cache: Path) -> LmDataConfig:
    text = TextLmDatasetFormat(text_key=run.data.train.column)
    urls = {f"{split}_urls": [source.path] for split, source in run.data.sources.items()}
    source = UrlDatasetSourceConfig(**urls, format=text)
    component = DatasetComponent(source=source, cache_dir=str(cache), format=text, pack=True)
    return LmDataConfig(
        tokenizer=run.data.tokenizer, cache_dir=str(cache), components={"text": component}
    )


def trainer_config(run: Run, folder: Path) -> TrainerConfig:
    train = run.train
    return TrainerConfig(
        id="bare",
        seed=train.seed,
        mp=jmp.get_policy(f"params=float32,compute={train.precision},output=float32"),
        num_train_steps=train.total_steps,
        train_batch_size=train.batch_size,
        steps_per_eval=train.eval_every,
        max_eval_batches=train.eval_rows and train.eval_rows // train.batch_size,
        checkpointer=CheckpointerConfig(
            base_path=str(folder / "checkpoints"),
            save_interval=timedelta(minutes=10),
            keep=[{"every": run.checkpoints.every}],
        ),
        tracker=_ClockConfig(),
        log_dir=folder / "logs",
        jax_compilation_cache_dir=str(folder.parent / "compiled"),
        log_jaxprs=False,
        log_xla_hlo=False,
        require_accelerator=False,
        distributed=DistributedConfig(initialize_jax_distributed=False),
    )


def main(spec: Path, folder: Path) -> None:
    run = Run.from_dict(json.loads(spec.read_bytes()))
    # Left to itself, it would look the model's class up on the hub.
    local = dict.fromkeys(["reference_checkpoint", "tokenizer"], run.data.tokenizer)
    schedule = {"warmup": run.schedule.warmup, "min_lr_ratio": run.schedule.floor}
    config = train_lm.TrainLmConfig(
        data=data_config(run, folder.parent / "tokens"),
        trainer=trainer_config(run, folder),
        model=dataclasses.replace(model_config(run, "cpu", "jax_flash"), **local),
        optimizer=dataclasses.replace(
            adam_config(run), learning_rate=run.optimizer.lr, lr_schedule="cosine", **schedule
        ),
        hf_save_path=str(folder / "hf"),
    )
    train_lm.main(config)
    print(json.dumps(list(step_ends.values())))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
