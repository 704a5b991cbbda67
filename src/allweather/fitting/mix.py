"""What a list of suites asks an adapter to learn."""

from collections.abc import Sequence
from typing import NamedTuple

from allweather.corruptions import operators
from allweather.corruptions.scenes import SceneChange
from allweather.corruptions.schedule import Chain, Mode
from allweather.corruptions.suites import get_suite


class MixEntry(NamedTuple):
    """One kind of input, which has a share of each batch and a validation score.

    Attributes:
        mode: The first operator, with its base severity.
        band: The bounds of its severity, where its suite sets them apart from the base.
        scene: What is done to the scene before it.
        then: Further chains. Each adds an operator that is drawn at random.
        group: Its suite's place in the list. Each suite has an equal share of a batch.
    """

    mode: Mode
    band: tuple[float, float] | None = None
    scene: SceneChange | None = None
    then: tuple[Chain, ...] = ()
    group: int = 0

    @property
    def name(self) -> str:
        """Such as "clean", "rain@0.6" or "video-hard+rain@0.3-1+2 more"."""
        severity = "-".join(f"{end:g}" for end in self.band or [self.mode.severity])
        parts = [self.scene.name] if self.scene else []
        parts += [f"{self.mode.corruption}@{severity}"] if self.mode.severity else []
        parts += [self.mode.operator.variant] if self.mode.operator.variant else []
        parts += [f"{len(self.then)} more"] if self.then else []
        return "+".join(parts) or "clean"


CLEAN = MixEntry(Mode(operators.CLEAN, 0.0))


def build_mix(suites: Sequence[str]) -> list[MixEntry]:
    """Lists the suites' entries, after `CLEAN`: an adapter must leave good frames usable."""
    mix = [CLEAN]
    for group, suite in enumerate(get_suite(name) for name in suites if name != "clean"):
        if suite.chains:
            first, then = suite.chains[0], suite.chains[1:]
            mix += [MixEntry(mode, first.band, suite.scene, then, group) for mode in first.modes]
        else:
            mix.append(CLEAN._replace(scene=suite.scene, group=group))
    return list(dict.fromkeys(mix))
