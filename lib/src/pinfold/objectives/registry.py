"""The objectives that a run can name. Each is imported only by the runs that use it."""

OBJECTIVES = {
    "lm": "pinfold.objectives.lm.objective:LanguageModelling",
    "sft": "pinfold.objectives.sft.objective:FineTuning",
    "dpo": "pinfold.objectives.preference.objective:Preferences",
}
