"""The node that tokenizes a run's data on a cluster's CPUs, ahead of the run."""

from typing import ClassVar

from pinfold.nodes.function.spec import Artifact
from pinfold.nodes.map.spec import ShardJob
from pinfold.nodes.train.spec.run import Run


class TokenizedData(Artifact):
    """A node that planning adds for a run. Runs with the same data share it."""

    kind: ClassVar[str] = "pinfold.nodes.train.plan.tokenizing:TokenizingKind"
    work: ClassVar[str] = "pinfold.nodes.train.work.tokenizing:Tokenizing"


class TokenizingJob(ShardJob):
    action: str = "tokenize"
    run: Run
    """The run whose data is tokenized."""

    @property
    def rewinds(self) -> bool:
        """Always true, because the tokens are kept in a cache, which may have lost them."""
        return True
