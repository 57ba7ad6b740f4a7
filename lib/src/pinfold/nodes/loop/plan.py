"""How an experiment's own loop is planned. Its generator runs in the launcher, like launch.py."""

import copy
import inspect
import pkgutil
import traceback
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

from pinfold.analysis.tables import counted
from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.graph import Graph, collect
from pinfold.graph.planning.growth import GrowingKind, Progress, Rounds
from pinfold.graph.planning.resolver import Resolver
from pinfold.nodes.loop.spec import Loop
from pinfold.spec.components import module_of
from pinfold.spec.errors import InputError, PinfoldError, brief, describe_error
from pinfold.spec.growing import MAX_GROWN, Finished
from pinfold.spec.node import Node
from pinfold.spec.signature import checked_options


class LoopKind(GrowingKind[Loop]):
    verb = "go on"
    word = "loop"

    def load_code(self, context: LaunchContext, nodes: Sequence[Loop]) -> None:
        super().load_code(context, nodes)
        for loop in nodes:
            _generator_of(context, loop)

    def rounds(self, resolver: Resolver, node: Loop, progress: Progress) -> Rounds:
        # A second copy gets the same results. If the two disagree, something else has a say.
        copies = [_generator_of(resolver.context, node) for _ in range(2)]
        count = _Count(resolver.graph, node)
        sent: Finished | list[Finished] | None = None
        for number in range(1, MAX_GROWN + 1):
            (asked, has_ended), repeated = (_step(node, g, copy.copy(sent)) for g in copies)
            if (asked, has_ended) != repeated:
                raise InputError(
                    f"{node.name} asked for other nodes when round {number} was repeated. It must "
                    "decide from its results alone: take out any use of the clock, of unseeded "
                    "random numbers, and of variables outside the function."
                )
            nodes = _nodes_in(node, asked, has_ended)
            progress.nodes_left = count.room_after(nodes, number)
            results = yield nodes
            count.add_ended(nodes)
            if has_ended:
                _conclude(node, nodes, results, number - 1, progress)
                return
            sent = results[0] if isinstance(asked, Node) else results
        raise InputError(f"{node.name} has stopped at the limit of {MAX_GROWN:,} rounds.")


def _generator_of(context: LaunchContext, loop: Loop) -> Generator[Any, Any, Any]:
    """Call the loop's function, on the experiment's code as it was when the launch began."""
    options = checked_options(loop.call, context.modules.tree_of(loop.function))
    nodes = {name: copy.copy(given) for name, given in (loop.nodes or {}).items()}
    try:
        generator = pkgutil.resolve_name(loop.function)(**nodes, **copy.deepcopy(options))
    except Exception as error:
        raise _failure(loop, error) from error
    if not inspect.isgenerator(generator):
        raise InputError(
            f"{loop.name}: {loop.function} must be a generator, which gets a node's result with "
            "`result = yield node`."
        )
    return generator


def _step(loop: Loop, generator: Generator[Any, Any, Any], sent: object) -> tuple[Any, bool]:
    """Return what the generator yields or returns next, and whether it has returned."""
    try:
        asked = generator.send(sent)
        return list(asked) if isinstance(asked, Iterator | tuple) else asked, False
    except StopIteration as end:
        return end.value.node if isinstance(end.value, Finished) else end.value, True
    except Exception as error:
        raise _failure(loop, error) from error


def _failure(loop: Loop, error: Exception) -> InputError:
    """Return an error of the loop's own code as a message that names the line."""
    file = f"{module_of(loop.function)}.py"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == file]
    where = f"{file}:{lines[-1]}" if lines else loop.function
    why = str(error) if isinstance(error, PinfoldError) else describe_error(error)
    return InputError(f"{loop.name} failed at {where}. {why}")


def _nodes_in(loop: Loop, asked: object, has_ended: bool) -> list[Node]:
    if isinstance(asked, Node):
        return [asked]
    if has_ended:
        if asked is not None:
            raise InputError(f"{loop.name} must return one node or nothing, not {brief(asked)}.")
        return []
    if not (isinstance(asked, list) and all(isinstance(item, Node) for item in asked)):
        raise InputError(f"{loop.name} must yield a node or a list of nodes, not {brief(asked)}.")
    return asked


class _Count:
    """Counts a loop's runs and artifacts against its limit.

    A search or a loop within it counts as its own limit until it ends, and then as what it made.
    """

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self._graph, self._loop = graph, loop
        self._ended: set[str] = set()
        self._jobs = 0

    def room_after(self, nodes: Sequence[Node], round_number: int) -> int:
        """Return how many more nodes the limit allows after this round. Raise if it is passed."""
        loop, needed = self._loop, collect(nodes)[0] if nodes else {}
        new = (node for name, node in needed.items() if name not in self._ended)
        if (total := self._jobs + sum(node.most_jobs for node in new)) > loop.max_nodes:
            raise InputError(
                f"{loop.name} has stopped at its limit: round {round_number} could bring it to "
                f"{total:,} nodes, and max_nodes is {loop.max_nodes:,}. Raise that, and it goes on "
                "from the nodes that exist."
            )
        return loop.max_nodes - total

    def add_ended(self, nodes: Sequence[Node]) -> None:
        names = self._graph.with_all_they_need((node.label for node in nodes), self._ended)
        self._jobs += sum(self._graph.nodes[name].has_job for name in names)
        self._ended |= names


def _conclude(
    loop: Loop,
    returned: Sequence[Node],
    results: Sequence[Finished],
    rounds: int,
    progress: Progress,
) -> None:
    progress.details["rounds"] = rounds
    progress.message = f"It ended after {counted(rounds, 'round')}."
    for node, result in zip(returned, results, strict=True):
        if result.state == "diverged":
            raise InputError(f"{loop.name} returned {result.node.label}, which has diverged.")
        progress.final = dict(result.final)
        if result.path:
            progress.winner = node.label
            progress.message = (
                f"It ended after {counted(rounds, 'round')}, with {result.node.label}."
            )
        else:
            progress.details["verdict"] = result.details.get("verdict")
