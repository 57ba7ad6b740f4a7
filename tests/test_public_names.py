"""What programs may rely on. A line may be added here, and none removed."""

import inspect

import pinfold as pf

CLASSES = """
AdamW Checkpoints Data Divergence Dpo Execution Init InputError Lora Mesh PinfoldError Profiler
RopeScaling Run Scale Schedule Size Source Task Torch Training Transformer rules
Artifact Node Optimizer Resources Workspace
Decontaminate Deduplicate Map TrainTokenizer
Group Jax Loss Muon Sft Transform
Answers Benchmark Choices Evaluate Sample Samples
Objective PairLoss Selection
Finished Geometric Linear Loop
Distill Reward Rl RlLoss Rollout
"""

FUNCTIONS = {
    "best": "candidates metric highest name",
    "compare": "baseline candidate metric seeds highest name",
    "ladder": "base sizes rules",
    "launch": "runs",
    "load_rollouts": "run",
    "load_runs": "store",
    "missing": "reason",
    "pretrained": "path",
    "published": "name",
    "search": "base axes metric name highest seeds max_runs max_gpu_hours",
    "sweep": "base grid",
    "wsds_rule": "multiple max_devices first_multiple batch_tokens learning_rate",
}
RULES = {
    "batch_tokens": "parameters",
    "batching": "target microbatch min_devices max_devices",
    "chinchilla_tokens": "parameters multiple",
    "learning_rate": "parameters",
    "warmup_tokens": "parameters",
}


def test_the_public_names_and_their_arguments():
    assert set(pf.__all__) == {*CLASSES.split(), *FUNCTIONS}
    assert set(pf.rules.__all__) == {"Batching", *RULES}
    for module, functions in ((pf, FUNCTIONS), (pf.rules, RULES)):
        for name, arguments in functions.items():
            assert list(inspect.signature(getattr(module, name)).parameters) == arguments.split()
