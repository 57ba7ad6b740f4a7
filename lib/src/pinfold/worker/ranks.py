"""How the processes of one job keep in step. All run the same code, and the first decides."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast


class Ranks:
    """As it stands, a job of one process."""

    rank = 0
    coordinator: str | None = None
    """`HOST:PORT` on the first, kept free for a framework's own rendezvous."""

    def decide[T](self, choose: Callable[[], T]) -> T:
        """The first calls this, and all get its result, as JSON carries it."""
        return cast(T, self._share(self.on_first(choose)))

    def on_first[T](self, make: Callable[[], T]) -> T:
        """The others get None, so the result is only for use within `decide`."""
        return make() if self.rank == 0 else cast(T, None)

    def meet(self) -> None:
        """The first goes on once all have come this far."""

    def first_then_others[T](self, make: Callable[[], T]) -> T:
        """For work that the others then find in a shared cache."""
        made = self.on_first(make)
        self._share(None)
        made = made if self.rank == 0 else make()
        self.meet()
        return made

    @contextlib.contextmanager
    def entered[T](self, opener: Callable[[], contextlib.AbstractContextManager[T]]) -> Iterator[T]:
        """The first enters a context for all, and leaves it once all are through the block."""
        with contextlib.ExitStack() as stack:
            yield self.decide(lambda: stack.enter_context(opener()))
            self.meet()

    def _share(self, value: Any) -> Any:
        return value
