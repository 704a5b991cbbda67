"""SAC from pixels (Haarnoja et al. 2018), and DrQ (Kostrikov et al. 2021), which adds a shift."""

from allweather.agents.pixel import pixel_agent
from allweather.agents.sac import DEBUG, Sac, Settings, small

SAC = pixel_agent(
    Sac,
    {
        "default": Settings(shift=0),
        "small": Settings(**small(shift=0, env_steps=26_000)),
        "debug": Settings(**DEBUG, shift=0),
    },
)
# With one view of each observation, as in DMC-GB.
DRQ = pixel_agent(
    Sac, {"default": Settings(), "small": Settings(**small()), "debug": Settings(**DEBUG)}
)
