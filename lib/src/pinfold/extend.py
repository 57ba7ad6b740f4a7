"""The classes with which an experiment writes an objective of its own. See docs/ideas.md."""

from pinfold.objectives.base import Settings
from pinfold.objectives.lm.objective import LanguageModelling
from pinfold.objectives.preference.objective import Preferences
from pinfold.objectives.sft.objective import FineTuning

__all__ = ["FineTuning", "LanguageModelling", "Preferences", "Settings"]
