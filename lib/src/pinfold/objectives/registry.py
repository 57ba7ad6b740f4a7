"""The objectives that a run can name. Each is imported only by the runs that use it."""

OBJECTIVES = {
    "lm": "pinfold.objectives.lm.objective:LanguageModelling",
    "sft": "pinfold.objectives.sft.objective:FineTuning",
    "dpo": "pinfold.objectives.preference.objective:Preferences",
    "rl": "pinfold.objectives.rl.objective:Reinforcement",
}
PROCEDURES = {
    "rl": "pinfold.objectives.rl.procedure:Reinforcing",
    "distill": "pinfold.objectives.distill.procedure:Distilling",
}
"""The class that takes a run's steps, by the section that selects it. The first one set counts."""
