"""The learning algorithms. The names here are what an agent from outside builds on."""

from allweather.agents.controller import Controller
from allweather.agents.pixel import PixelLearner
from allweather.agents.schedule import Schedule

__all__ = ["Controller", "PixelLearner", "Schedule"]
