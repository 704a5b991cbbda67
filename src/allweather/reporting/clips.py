"""Side-by-side clips of one episode, in each condition."""

from collections.abc import Iterator, Mapping

import numpy as np

from allweather.evaluation.film import Film
from allweather.media.panels import banner, grid, panel

WIDTH = 226


class Comparison:
    """The films of one episode, by title. Iterating gives its pictures.

    Attributes:
        last: The film with the adapter, or else the last one.
    """

    def __init__(self, films: Mapping[str, Film]) -> None:
        self._films = films
        *_, self.last = films.values()

    def __len__(self) -> int:
        return max(film.length for film in self._films.values())

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.picture, range(len(self)))

    def picture(self, step: int) -> np.ndarray:
        """Above, the policy in each condition; below, the adapter. An ended run stands still."""
        panels = []
        for film in self._films.values():
            t = min(step, film.length - 1)
            state = film.columns["captions"][t] if t == step else "ended"
            text = f"{state}, return {film.columns['rewards'][: t + 1].sum():.0f}"
            panels.append(panel(film.image("frames", t), text, WIDTH))
        rows = [[banner(title, WIDTH) for title in self._films], panels]
        if "output" in self.last.columns:
            rows.append(self._adapter_row(min(step, self.last.length - 1)))
        return grid(rows)

    def _adapter_row(self, t: int) -> list[np.ndarray]:
        film = self.last
        shown = {f"Input: {film.columns['captions'][t]}": film.image("frames", t)}
        if "mask" in film.columns:
            shown["Repaired"] = film.image("restored", t)
            shown["Mask"] = film.image("mask", t).repeat(3, -1)
        shown["What the policy sees"] = film.image("output", t)
        # Four small panels and their gaps span the three large ones.
        width = 168 if len(shown) == 4 else WIDTH
        return [panel(image, text, width) for text, image in shown.items()]
