"""What planning is alike for all nodes that run a trained model."""

import contextlib

from pinfold.graph.context import LaunchContext
from pinfold.graph.planning.plans import Plan, Problems, Waiting
from pinfold.graph.planning.resolver import Resolver
from pinfold.inference.model import MAX_DEFAULT_SEQ_LEN, Model, checkpoint_at
from pinfold.nodes.evaluate.plan.memory import forecast_memory
from pinfold.nodes.evaluate.plan.models import refuse_unfit_model
from pinfold.nodes.evaluate.spec import ModelNode
from pinfold.nodes.function.plan import FunctionKind
from pinfold.nodes.train.plan.branches import check_steps_read
from pinfold.nodes.train.spec.run import Run
from pinfold.preflight.forecast import Forecast
from pinfold.spec.paths import why_missing


class ModelNodeKind[N: ModelNode](FunctionKind[N]):
    def preview(self, resolver: Resolver, name: str, waiting: Waiting[N]) -> Waiting[N]:
        if waiting.waits_for:
            check_steps_read(resolver, waiting.node, takes_exports=True)
        refuse_unfit_model(waiting.node, resolver.graph.nodes)
        return super().preview(resolver, name, waiting)

    def protect_inputs(self, plan: Plan[N]) -> None:
        if checkpoint := checkpoint_at(plan.node.model):
            folder, step = checkpoint
            with contextlib.suppress(OSError):  # A run that we cannot write to is left alone.
                folder.checkpoints.protect(step, plan.id)

    def forecast(self, context: LaunchContext, plan: Plan[N], exact: bool) -> Forecast:
        memory = self._memory(context, plan.sized) if plan.sized else {}
        return memory | super().forecast(context, plan, exact)

    def problems(self, context: LaunchContext, node: N) -> Problems:
        doubts, faults = super().problems(context, node)
        return Problems([*doubts, *self._memory(context, node).get("problems", ())], faults)

    def _memory(self, context: LaunchContext, node: N) -> Forecast:
        """Count the memory, unless the model has yet to be made or a server will manage it."""
        if why_missing(node.model) or node.uses_server("vllm") or node.uses_server("llama.cpp"):
            return {}
        if checkpoint := checkpoint_at(node.model):
            run = Run.from_dict(checkpoint[0].record()["spec"])
            shape, length = run.model, node.seq_len or min(run.train.seq_len, MAX_DEFAULT_SEQ_LEN)
        else:
            model = Model(node.model, node.seq_len)
            shape, length = model.shape, model.seq_len
        if shape.is_custom:  # Only its own code knows its size.
            return {}
        return forecast_memory(node, shape, length, self.cluster_for(context, node))
