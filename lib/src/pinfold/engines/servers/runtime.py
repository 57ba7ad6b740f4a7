"""What the runtimes of all inference servers share."""

import abc
import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from pinfold.data.tokens.questions import Option
from pinfold.engines.servers.server import Server
from pinfold.inference.generation import Chosen, Generation
from pinfold.inference.model import Model
from pinfold.inference.paging import rounded
from pinfold.inference.runtime import OptionScore
from pinfold.nodes.evaluate.spec import check_server_takes
from pinfold.spec.errors import InputError

_LEAST_TOKENS = 512


class ServerRuntime(abc.ABC):
    """A runtime that sends token ids and gets token ids. Stop texts are found on our side."""

    name: str

    def __init__(self, model: Model) -> None:
        self._model = model
        self._server: Server | None = None
        self._length = 0
        self._slots = 1
        """The number of requests that the server works on at once."""

    @abc.abstractmethod
    def _start(self, length: int) -> tuple[Server, int]:
        """Start a server for texts of up to this length, and return it with its slots."""

    @abc.abstractmethod
    def _tokens(self, server: Server, draft: Generation) -> Generator[Chosen]:
        """Yield what the server writes after a draft's prompt."""

    @abc.abstractmethod
    def _score(self, server: Server, option: Option) -> OptionScore: ...

    def score(self, options: Sequence[Option]) -> list[OptionScore]:
        server = self._running(max(len(option.tokens) for option in options))
        scores = dict(
            self._each(lambda n: (n, self._score(server, options[n])), range(len(options)))
        )
        return [scores[number] for number in range(len(options))]

    def write(self, drafts: Sequence[Generation]) -> Iterator[Generation]:
        if drafts[0].process:
            raise self._lacks("process")
        check_server_takes(self.name.lower(), drafts[0].sampling)
        server = self._running(max(len(draft.prompt) + draft.limit for draft in drafts))

        def finish(draft: Generation) -> Generation:
            with contextlib.closing(self._tokens(server, draft)) as tokens:
                for chosen in tokens:
                    draft.append(chosen)
                    if draft.is_done:
                        return draft
            raise server.failure(f"ended a text early, after {len(draft.written):,} tokens")

        return self._each(finish, drafts)

    def hidden_states(self, tokens: Sequence[int], layers: Sequence[int]) -> list[Any]:
        raise self._lacks("hidden states")

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server, self._length = None, 0

    def _lacks(self, what: str) -> InputError:
        return InputError(f'{self.name} offers no {what}. Use the engine "torch" or "levanter".')

    def _running(self, length: int) -> Server:
        if not self._server or length > self._length:
            self.close()
            self._length = rounded(max(_LEAST_TOKENS, length))
            self._server, self._slots = self._start(self._length)
        return self._server

    def _each[T, R](self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield the results as they come. After a failure, end the server and so all requests."""
        pool = ThreadPoolExecutor(self._slots)
        try:
            for future in as_completed([pool.submit(request, item) for item in items]):
                yield future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            self.close()
            raise
        finally:
            pool.shutdown()
