"""The function of a `Sample`: a model's text for each row of one part."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator

from pinfold.data.formats.readers import Row
from pinfold.data.formats.records import RowRecord
from pinfold.data.sets.prompts import Prompt, read_prompt
from pinfold.inference.model import Model
from pinfold.inference.runtime import Loaded
from pinfold.nodes.function.spec import ArtifactJob
from pinfold.nodes.map.spec import Sample


def sample(rows: Iterator[Row], settings: Sample, job: ArtifactJob) -> Iterator[Row]:
    loaded = _loaded(settings.model, settings.chat_template, settings.engine, job.inputs["model"])

    source = settings.source

    def prompt_in(row: Row) -> Prompt:
        record = RowRecord.of(row, "its row", source.ignored, "", source.fields or ())
        if settings.into.lower() in record.fields:
            raise record.error(f"it has a {settings.into!r} already. Set `into` to another field.")
        prompt = read_prompt(record, source.column)
        # Encode here, so that an error is raised while its row is the current one.
        return dataclasses.replace(prompt, tokens=loaded.model.encode_prompt(prompt, settings.chat))

    rows, again = itertools.tee(rows)
    # A map seeds `random` by its part, so a prompt that is repeated gets new draws in each.
    written = loaded.sample(map(prompt_in, again), settings, salt=random.getrandbits(64))
    for row, (_, completions) in zip(rows, written, strict=True):
        for completion in completions:
            yield row | {settings.into: completion.text, "stopped": completion.stopped}


@functools.cache
def _loaded(path: str, template: str | None, runtime: str, expected: str) -> Loaded:
    (model := Model(path, template=template)).require_digest(expected)
    return Loaded(model, runtime)
