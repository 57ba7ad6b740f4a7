"""Entering a launch into the store's ledger."""

import json
import logging
import time
from collections.abc import Iterator, Mapping

from pinfold.graph.context import LaunchContext
from pinfold.project.audit.secrets import refuse_keys, without_credentials
from pinfold.project.pins import harness
from pinfold.project.snapshots import code_files, keep_code
from pinfold.spec.errors import InputError, brief, describe_error
from pinfold.spec.growing import as_json
from pinfold.spec.secrets import is_secret_name, redact, refuse_secrets, secret_values
from pinfold.store.launches import LaunchStart, Ledger, new_launch_id
from pinfold.workspace.results import Results
from pinfold.workspace.selection import Selection

_LONGEST_NOTE = 10_000
_log = logging.getLogger(__name__)


class Recorder:
    """Writes one launch's entry. The launch goes on without it where the store is read-only."""

    def __init__(
        self, context: LaunchContext, selection: Selection, verb: str, note: str | None
    ) -> None:
        self._context, self._verb, self._ledger = context, verb, Ledger(context.store)
        self._secrets = secret_values(context.cluster.secrets)
        self._note = _checked_note(note, self._secrets)
        self._options = list(_safe_options(selection, self._secrets))
        self._started = time.time()
        # Read at once, since the files may be edited while the data is tokenized.
        self._files = code_files(context.project.folder, context.modules.files)
        self._is_entered = False
        self.id = context.launch_id = new_launch_id()

    def start(self, further_files: Mapping[str, bytes] | None = None) -> list[str]:
        """Write the entry, and return the names of the files that a secret kept out of it."""
        context, files = self._context, self._files | dict(further_files or {})
        code, withheld = keep_code(self._ledger, context.project.folder, files, self._secrets)
        self._ledger.write_start(
            LaunchStart(
                id=self.id,
                experiment=context.project.name,
                verb=self._verb,
                started=self._started,
                note=self._note,
                scale=context.scale,
                options=self._options,
                harness=harness.describe(),
                code=code,
                withheld=withheld,
            )
        )
        self._is_entered = True
        return withheld

    def try_to_start(self) -> None:
        try:
            if withheld := self.start():
                _log.warning(
                    "warning: the history keeps no copy of %s, which may hold a secret.",
                    ", ".join(withheld),
                )
        except OSError as error:
            _log.warning("warning: this launch is not in the history: %s.", describe_error(error))

    def end(self, results: Results, is_interrupted: bool, has_waited: bool) -> None:
        state = "detached" if not has_waited else "done" if results.succeeded else "failed"
        try:
            if self._is_entered:
                state = "interrupted" if is_interrupted else state
                self._ledger.write_end(self.id, "end", state, results.nodes, self._secrets)
        except OSError as error:
            _log.warning("warning: the history lacks this result: %s.", describe_error(error))


def _checked_note(note: str | None, secrets: dict[str, str]) -> str | None:
    if note is None:
        return None
    if not isinstance(note, str):
        raise InputError(f"A note is text, not {brief(note)}.")
    if len(note) > _LONGEST_NOTE:
        raise InputError(f"The note has {len(note):,} characters. The limit is {_LONGEST_NOTE:,}.")
    refuse_secrets(note.encode(errors="replace"), "The note", secrets)
    refuse_keys(note, "The note")
    return without_credentials(note).strip() or None


def _safe_options(selection: Selection, secrets: dict[str, str]) -> Iterator[str]:
    """Yield the launch's command line without its note, and with every secret taken out."""
    arguments = selection.arguments
    if arguments is None:
        arguments = [f"--only={pattern}" for pattern in selection.only]
        arguments += [f"--set={p}={json.dumps(as_json(v))}" for p, v in selection.overrides.items()]
    previous = ""
    for position, argument in enumerate(arguments):
        flag, equals, _ = argument.partition("=")
        is_note = "--note" in (flag, previous) or "--pinfold-note" in (flag, previous)
        if _names_a_secret(previous):
            yield "***"
        elif equals and _names_a_secret(flag):
            yield f"{flag}=***"
        elif not (is_note or argument == "--json" or (argument == "run" and not position)):
            yield without_credentials(redact(argument, secrets))
        previous = "" if equals else argument


def _names_a_secret(flag: str) -> bool:
    return flag.startswith("--") and is_secret_name(flag.replace("-", "_"))
