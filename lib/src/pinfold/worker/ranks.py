"""How the processes of one job keep in step. All run the same code, and rank 0 decides."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast


class Ranks:
    """The operations that keep a job's ranks in step. This base class is a job of one process."""

    rank = 0
    coordinator: str | None = None
    """A `HOST:PORT` on rank 0 that is kept free for a framework's own rendezvous."""

    def decide[T](self, choose: Callable[[], T]) -> T:
        """Call `choose` on rank 0, and return its result on every rank, as JSON carries it."""
        return cast(T, self._share(self.on_first(choose)))

    def on_first[T](self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0. Other ranks get None, so use the result only within `decide`."""
        return make() if self.rank == 0 else cast(T, None)

    def meet(self) -> None:
        """Make rank 0 wait until all ranks have come this far."""

    def first_then_others[T](self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0, and then on the others, which find its work in a shared cache."""
        result = self.on_first(make)
        self._share(None)
        result = result if self.rank == 0 else make()
        self.meet()
        return result

    @contextlib.contextmanager
    def entered[T](self, opener: Callable[[], contextlib.AbstractContextManager[T]]) -> Iterator[T]:
        """Enter a context on rank 0 for all ranks, and leave it once all are through the block."""
        with contextlib.ExitStack() as stack:
            yield self.decide(lambda: stack.enter_context(opener()))
            self.meet()

    def _share(self, value: Any) -> Any:
        return value
