"""The work of a `Sample`: a model's text for each row of its source."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from pinfold.data.formats.readers import Row
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.prompts import Prompt, read_prompt
from pinfold.data.shards.shelf import PartFacts, Recipe
from pinfold.data.sources.parts import Part
from pinfold.inference.generation import PROBABILITY_FIELDS
from pinfold.inference.journal import JOURNALS, Journal
from pinfold.inference.model import Model
from pinfold.inference.resumable import Resumable
from pinfold.inference.runtime import Loaded, Repeats
from pinfold.machine import usable_cores
from pinfold.nodes.evaluate.work.loading import open_model
from pinfold.nodes.map.spec import Sample
from pinfold.nodes.map.work.mapper import Mapper
from pinfold.nodes.map.work.mapping import Applying
from pinfold.spec.errors import InputError
from pinfold.store.documents import digest
from pinfold.store.records import SettingsJson
from pinfold.store.runs import Store


class Writing(Applying):
    @property
    def _maker(self) -> type:
        return SampleMapper

    def _recipe(self, name: str) -> Recipe:
        recipe, parts = super()._recipe(name), [part.to_list() for part in self._parts(name)]
        arguments = {**recipe.arguments, "parts": parts}
        return dataclasses.replace(recipe, arguments=arguments, threads=usable_cores())


class SampleMapper(Mapper):
    """A maker of shards that loads the model once, and knows the prompts before each part."""

    def __init__(self, job: SettingsJson, code: str, parts: list[list[Any]]) -> None:
        super().__init__(job, code)
        self._settings, self._parts = cast(Sample, self._map), list(map(Part.from_list, parts))
        # A server, and the export of a checkpoint, last for as long as this process.
        self._resources = contextlib.ExitStack()

    def write(self, parts: Sequence[Part], folder: Path) -> list[PartFacts]:
        try:
            return super().write(parts, folder)
        finally:
            if "_journal" in vars(self):
                print(self._journal.describe(), flush=True)

    def _arguments(self, part: Part) -> dict[str, object]:
        repeats = Repeats()
        repeats.counts.update(self._earlier[part.number, part.start])
        return {"settings": self._settings, "loaded": self._loaded, "repeats": repeats}

    @functools.cached_property
    def _journal(self) -> Journal:
        inputs = self._job.inputs
        code = [inputs.get(name) for name in ("harness", "lock", "code")]
        key = digest([self._settings.what_decides_logits(inputs), code])[:32]
        return Journal(Store.open(self._job.store).shared_cache / JOURNALS / key)

    @functools.cached_property
    def _loaded(self) -> Loaded:
        return Resumable(open_model(self._settings, self._job, self._resources), self._journal)

    @functools.cached_property
    def _earlier(self) -> dict[tuple[int, int], dict[bytes, int]]:
        """For each part, how often those of its prompts that are repeats came in earlier parts."""
        repeats, earlier = Repeats(), {}
        for part in self._parts:
            keys = list(self._keys_in(part)) if len(self._parts) > 1 else []
            counts = repeats.counts
            earlier[part.number, part.start] = {key: counts[key] for key in keys if key in counts}
            counts.update(keys)
        return earlier

    def _keys_in(self, part: Part) -> Iterator[bytes]:
        # The part's own turn reports a bad row, with its line.
        with contextlib.suppress(InputError):
            for _, row in self._read(part):
                yield Repeats.key(_prompt_in(row, self._settings, self._loaded.model).tokens or ())


def sample(
    rows: Iterator[Row], settings: Sample, loaded: Loaded, repeats: Repeats
) -> Iterator[Row]:
    rows, again = itertools.tee(rows)
    prompts = (_prompt_in(row, settings, loaded.model) for row in again)
    for row, (_, completions) in zip(
        rows, loaded.sample(prompts, settings, None, repeats), strict=True
    ):
        for completion in completions:
            more = completion.probabilities() if settings.keeps_log_probs else {}
            yield row | {settings.into: completion.text, "stopped": completion.stopped, **more}


def _prompt_in(row: Row, settings: Sample, model: Model) -> Prompt:
    source = settings.source
    record = RowRecord.of(row, "its row", source.ignored, "", source.fields or ())
    if settings.into.lower() in record.fields:
        raise record.error(f"it has a {settings.into!r} already. Set `into` to another field.")
    for name in PROBABILITY_FIELDS if settings.keeps_log_probs else ():
        if name in row:
            raise record.error(
                f"its {name!r} would be replaced by the sample's. Rename that field."
            )
    prompt = read_prompt(record, source.column)
    # Encode here, so that an error is raised while its row is the current one.
    return dataclasses.replace(prompt, tokens=model.encode_prompt(prompt, settings.chat))
