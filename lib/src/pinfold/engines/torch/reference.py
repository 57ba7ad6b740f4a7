"""Training a model of transformers beside a frozen copy of its first weights."""

import functools
from typing import Any

import torch.distributed.checkpoint as dcp

from pinfold.engines.torch.decoder import Decoder
from pinfold.engines.torch.language import LanguageEngine
from pinfold.engines.torch.spreading import spread
from pinfold.engines.torch.storage import checkpoint_errors
from pinfold.store.runs import NodeFolder


class ReferenceEngine(LanguageEngine):
    """The base of the engines whose objective may hold the model against a reference."""

    def _resume_training(self, model: Any) -> None:
        """Return to training mode, with dropout only in the adapters.

        With its own dropout on, the model would differ from its reference from the first step.
        """
        model.train()
        for name, module in model.inner.named_modules():
            module.training = ".lora_dropout" in name

    @functools.cached_property
    def _reference_model(self) -> Decoder:
        """The policy before its first step."""
        run, init = self._run, self._run.train.init
        weights = run.objective_settings.reference_weights
        model: Decoder = self._build().requires_grad_(False)
        spread(model, run, self._layout)
        self._place(model, weights or run.model.weights)
        if init and init.load == "weights" and not weights:
            shelf = NodeFolder.open(init.run).checkpoints
            with shelf.loading(init.step or 0) as source, checkpoint_errors():
                dcp.load({"model": self._weights(model)}, checkpoint_id=source)
        return model
