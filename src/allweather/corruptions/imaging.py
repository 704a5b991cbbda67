"""What operators and generated backgrounds have in common: random draws, blur and geometry."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.core.seeds import derive_seed
from allweather.media.frames import Size


class Draws:
    """Random numbers for a batch of B frames, of which each generator serves `frames_each`.

    One generator for the whole batch, on any device, is the quick form, for training.

    Attributes:
        elapsed: The steps since the operator became active. For independent frames, 0.
        previous: The frames that the last step gave. For independent frames, None.
    """

    elapsed = 0.0
    previous: Tensor | None = None

    def __init__(self, generators: Sequence[torch.Generator], frames_each: int) -> None:
        self._generators = generators
        self._frames_each = frames_each

    def uniform(self, *shape: int) -> Tensor:
        """Draws (B, *shape) float32 from U[0, 1)."""
        return self._fill(Tensor.uniform_, shape)

    def normal(self, *shape: int) -> Tensor:
        """Draws (B, *shape) float32 from N(0, 1)."""
        return self._fill(Tensor.normal_, shape)

    def _fill(self, sample: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        size = len(self._generators), self._frames_each, *shape
        values = torch.empty(size, device=self._generators[0].device)
        for part, generator in zip(values, self._generators, strict=True):
            sample(part, generator=generator)
        return values.flatten(0, 1)

    def poisson(self, rates: Tensor) -> Tensor:
        """Draws a count for each of (B, ...) rates."""
        return _cat(list(map(torch.poisson, rates.split(self._frames_each), self._generators)))

    def held(self, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
        """Returns `make(draws, *args)`: in a sequence, the same while the operator stays active."""
        return make(self, *args)

    def delayed(self, o: Tensor, steps: Tensor, most: int) -> Tensor:
        """In a sequence, returns the frames that this was given `steps` ago, or else its first."""
        return o


class StreamDraws(Draws):
    """A CPU generator for each frame, so that no frame depends on what else is in its batch."""

    def __init__(self, seeds: Sequence[int]) -> None:
        super().__init__([torch.Generator().manual_seed(seed) for seed in seeds], frames_each=1)

    def poisson(self, rates: Tensor) -> Tensor:
        # NumPy's sampler is several times quicker than PyTorch's on a CPU.
        rngs = map(np.random.default_rng, (2**24 * self.uniform(4)).long().tolist())
        counts = [rng.poisson(rate) for rng, rate in zip(rngs, rates.numpy(), strict=True)]
        return _cat([torch.from_numpy(count).float()[None] for count in counts])


class SegmentDraws(StreamDraws):
    """The draws of one sequence, from when an operator becomes active until it gives way."""

    def __init__(self, seed: int) -> None:
        super().__init__([seed])
        self._seed = seed
        self._layouts: dict[Hashable, Tensor] = {}
        self._step = 0
        # By step: the frames of these draws, and of those that repeat them.
        self._past: dict[int, Tensor] = {}
        self._past_of_repeats: dict[int, Tensor] = {}

    def held(self, make: Callable[..., Tensor], *args: Hashable) -> Tensor:
        if (make, args) not in self._layouts:
            self._layouts[make, args] = make(StreamDraws([derive_seed(self._seed, "held")]), *args)
        return self._layouts[make, args]

    def delayed(self, o: Tensor, steps: Tensor, most: int) -> Tensor:
        past = self._past
        past[self._step] = o.clone()
        for step in [s for s in past if s < self._step - most or past[s].shape != o.shape]:
            del past[step]
        return past[min(step for step in past if step >= self._step - int(steps))].clone()

    def mark(self) -> None:
        """Starts a step, and remembers how far the draws have come."""
        self._step += 1
        self._mark = self._generators[0].get_state(), self.elapsed

    def since_mark(self) -> "SegmentDraws":
        """Returns other draws, which repeat these from their last `mark`."""
        draws = SegmentDraws(self._seed)
        state, draws.elapsed = self._mark
        draws._generators[0].set_state(state)
        draws._layouts, draws._step, draws._past = self._layouts, self._step, self._past_of_repeats
        return draws


def uniform(draw: Draws, count: int) -> Tensor:
    """A layout for `Draws.held`: `count` numbers from U[0, 1), as (count, B, 1, 1, 1)."""
    return draw.uniform(count, 1, 1, 1).transpose(0, 1)


def convolve(o: Tensor, kernel: Tensor) -> Tensor:
    """Convolves each frame with its own (K, K) kernel. By FFT, long kernels cost no more."""
    height, width = o.shape[-2:]
    reach = kernel.shape[-1] - 1
    padded = reflect(o.contiguous(), reach // 2)
    size = [_fft_size(side) for side in padded.shape[-2:]]
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded, size) * torch.fft.rfft2(kernel, size), size)
    return blurred[..., reach : reach + height, reach : reach + width]


def reflect(x: Tensor, border: int) -> Tensor:
    """Pads by reflection, several times over if the border is wider than the frame."""
    while border:
        step = min(border, min(x.shape[-2:]) - 1)
        x = F.pad(x, [step] * 4, mode="reflect")
        border -= step
    return x


def pixel_centres(size: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the (H, 1) rows and the (W,) columns of the pixels' centres."""
    y, x = (torch.arange(side, device=device) + 0.5 for side in size)
    return y[:, None], x


def canvas_size(o: Tensor, scale: float | None) -> Size:
    """The frame's size in the pixels of the formulas, which have 84 to the short side."""
    return round(o.shape[-2] / (scale or 1)), round(o.shape[-1] / (scale or 1))


def colour(o: Tensor, red: float, green: float, blue: float) -> Tensor:
    """Returns a (3, 1, 1) colour on the device of `o`, with no copy from the host."""
    return torch.stack([o.new_full((1, 1), value) for value in (red, green, blue)])


def fractal_noise(draw: Draws, channels: int, size: Size) -> Tensor:
    """Returns (B, channels, H, W) noise of deviation near 1, with equal power in each octave.

    That is the 1/f amplitude spectrum of natural images. Coarse octaves are drawn first, so the
    same draws give the same picture at any size, with more detail at a larger one.
    """
    octaves = max(min(size).bit_length() - 2, 1)
    noise = draw.normal(channels, 2, 2)
    for octave in range(octaves):
        sides = [round(side * 2 ** (octave + 2) / min(size)) for side in size]
        noise = F.interpolate(noise, sides, mode="bilinear") + draw.normal(channels, *sides)
    return F.interpolate(noise, size, mode="bilinear") / (0.5 * octaves + 0.5) ** 0.5


def _fft_size(side: int) -> int:
    """The next multiple of 16 with no prime factor over 7. FFTs are slow at other sizes."""
    blocks = -(-side // 16)
    while 210**12 % blocks:
        blocks += 1
    return 16 * blocks


def _cat(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)  # one part needs no copy
