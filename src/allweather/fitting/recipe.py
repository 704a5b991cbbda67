"""The adapter's recipe: its shape, how it is trained, and the network that it starts from."""

import bisect
import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

import torch
from annotated_types import Ge, Interval

from allweather.adapter.backends.network import load_net
from allweather.adapter.models.aco_moe import AcoMoe, Architecture
from allweather.adapter.models.generic import GENERIC_MODELS, Generic, GenericModel, GenericShape
from allweather.adapter.models.mender import Mender, MenderShape
from allweather.adapter.runtime import load_weights
from allweather.core.bounds import (
    Count,
    Natural,
    Share,
    check_fields,
    log_departures,
    resolve_preset,
)
from allweather.core.errors import InputError
from allweather.core.seeds import derive_seed

log = logging.getLogger(__name__)

Ablation = Literal["none", "single-expert", "mask-only", "rgb-only"]


@dataclass(frozen=True)
class Recipe(Architecture):
    """The shape of an adapter and its training.

    Attributes:
        model: The network: mender; moe for ACO-MoE; or a generic restorer to compare with, which
            is small unless the preset is paper.
        steps: The budget in updates, unless one in minutes is given.
        batch_size: Frames in an update. None means 12 on a CPU and 64 on a GPU, or 16 and 256 for
            ACO-MoE. A Mender takes fewer where they are larger than `side`.
        rate: The peak learning rate.
        weight_decay: The decoupled weight decay.
        anneal: Warms the rate up, then lowers it linearly to 0.
        muon: Trains the hidden convolutions with Muon instead of AdamW.
        flips: Mirrors half the frames, with their targets.
        foreground_share: The share of inputs that show the foreground scene, not the full one.
        favour_hard: Draws a suite's corruptions in proportion to their recent loss, not evenly.
        severity_spread: Severities are drawn within this fraction of each operator's base.
        from_zero_share: The share of severities that are instead drawn from zero up.
        augment: Also changes the frames' colours and speed, so that other rooms look familiar.
        side: The short side at which a Mender reads the weather, unless the frames are smaller.
        detail: The width of a Mender's network at the frames' own size, or 0 for none.
        feature_weight: How much a Mender's loss on a ResNet's features counts, such as 4. Its
            weights come from the Hugging Face Hub. It is for long fits.
        width: A generic restorer's channels at the frames' own size, in multiples of 4.
        blocks: Its blocks at each of four levels, and in NAFNet's middle or the others' refinement.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        crop: Frames with over twice the pixels of a square of this side are corrupted whole and
            then cropped to it. None keeps them whole.
        foreground_weight: How much the losses on the mask and on the foreground count, beside that
            on the restored frame. Raise it where the foreground is small.
        init: A trained adapter to go on from, such as dmc. Its shape replaces the preset's.
        task_heads: Gives each task its own last layer for the mask.
        specialist: A trained adapter with one expert, whose repair becomes the first expert's and
            stays frozen.
        monitor: Ends by training the monitor, which gives each frame a confidence.
        ablation: The paper's: single-expert is one widened to the parameters of all; mask-only
            drops the loss on the restored frame, and rgb-only the loss on the mask.
    """

    model: Literal["mender", "moe", GenericModel] = "moe"
    steps: Count = 15_000
    batch_size: Annotated[int, Ge(2)] | None = 1024
    rate: Share = 1e-4
    weight_decay: Share = 1e-4
    anneal: bool = False
    muon: bool = False
    flips: bool = True
    foreground_share: Share = 0.15
    favour_hard: bool = False
    severity_spread: Share = 0.1
    from_zero_share: Share = 0.0
    augment: bool = False
    side: Annotated[int, Interval(ge=16, le=512)] = 96
    detail: Annotated[int, Interval(ge=0, le=256)] = 16
    feature_weight: Annotated[float, Interval(ge=0, le=100)] = 0.0
    width: Annotated[int, Interval(ge=4, le=256)] = 48
    blocks: tuple[Natural, Natural, Natural, Natural, Natural] = (4, 6, 6, 8, 4)
    fixed_pixels: bool = True
    crop: Annotated[int, Ge(16)] | None = None
    task_heads: bool = False
    specialist: str | None = None
    monitor: bool = True
    ablation: Ablation = "none"
    foreground_weight: Annotated[float, Interval(ge=0.01, le=100)] = 1.0
    init: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        for name in ("specialist", "init"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        if self.init and (self.specialist or self.task_heads or self.ablation == "single-expert"):
            raise InputError(
                "init fixes the shape, so it cannot go with a specialist, task heads or the "
                "single-expert ablation. Drop one of them."
            )
        if self.width % 4:
            raise InputError(f"width must be a multiple of 4; got {self.width}.")
        if self.ablation == "single-expert" and self.experts == 1:
            raise InputError("There is one expert already. Use the preset paper, or set experts.")

    def batch_size_on(self, device: torch.device) -> int:
        on_cpu, on_gpu = (12, 64) if self.model == "mender" else (16, 256)
        return self.batch_size or (on_gpu if device.type == "cuda" else on_cpu)

    @property
    def for_validation(self) -> "Recipe":
        """Base severities and no augmentation, on the full scene unless it never learns that."""
        share = float(self.foreground_share == 1)
        return dataclasses.replace(
            self,
            flips=False,
            augment=False,
            severity_spread=0,
            from_zero_share=0,
            foreground_share=share,
        )

    @property
    def architecture(self) -> Architecture:
        names = [field.name for field in dataclasses.fields(Architecture)]
        shape = Architecture(**{name: getattr(self, name) for name in names})
        return _single_expert(shape) if self.ablation == "single-expert" else shape


@functools.cache
def _single_expert(shape: Architecture) -> Architecture:
    """Returns one expert, widened until the network has about the parameters of `shape`."""

    def parameters(shape: Architecture) -> int:
        with torch.device("meta"):
            return sum(p.numel() for p in AcoMoe(shape).parameters())

    def widened(hundredths: int) -> Architecture:
        return dataclasses.replace(shape, experts=1, decoder_gain=hundredths / 100)

    gains = range(6400)
    return widened(bisect.bisect(gains, parameters(shape), key=lambda g: parameters(widened(g))))


PRESETS = {
    "compact": Recipe(
        model="mender",
        widths=(24, 32, 48, 64),
        experts=1,
        steps=5000,
        batch_size=None,
        rate=1.5e-2,
        weight_decay=0.02,
        anneal=True,
        muon=True,
        flips=False,
        severity_spread=0.2,
        from_zero_share=0.4,
        fixed_pixels=False,
    ),
    "moe": Recipe(
        widths=(24, 32, 48, 64),
        experts=1,
        unshuffle=2,
        shared_trunk=True,
        decoder_convs=1,
        steps=5000,
        batch_size=None,
        rate=2e-2,
        weight_decay=0.02,
        anneal=True,
        muon=True,
        flips=False,
        favour_hard=True,
        severity_spread=0.3,
        fixed_pixels=False,
        crop=96,
    ),
    "paper": Recipe(),
}
# A small generic restorer is trained as the Mender is, and a published one as by its authors.
_SMALL = dataclasses.replace(
    PRESETS["compact"],
    batch_size=8,
    rate=5e-3,
    crop=96,
    monitor=False,
    width=8,
    blocks=(1, 1, 1, 1, 0),
)
_PUBLISHED = Recipe(batch_size=32, steps=300_000, crop=128, monitor=False)
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "nafnet": {"width": 32, "blocks": (1, 1, 1, 28, 1), "rate": 1e-3, "steps": 200_000},
    "restormer": {"rate": 3e-4},
    "promptir": {"rate": 2e-4},
    "adair": {"rate": 2e-4},
}
for _model in get_args(GenericModel):
    PRESETS[_model] = dataclasses.replace(_SMALL, model=_model)
    PRESETS[f"{_model}-paper"] = dataclasses.replace(
        _PUBLISHED, model=_model, **_AS_PUBLISHED[_model]
    )
PRESETS["nafnet"] = dataclasses.replace(PRESETS["nafnet"], blocks=(1, 1, 1, 2, 1))

# The settings that only some of the networks have.
MOE_ONLY = (
    *("experts", "unshuffle", "shared_trunk", "decoder_convs", "decoder_gain"),
    *("task_heads", "specialist", "ablation", "favour_hard"),
)
MENDER_ONLY = ("augment", "side", "detail", "feature_weight")
GENERIC_ONLY = ("width", "blocks")
ADAPTERS_ONLY = ("widths", "foreground_weight", "monitor")


def choose_preset(preset: str, settings: Mapping[str, Any]) -> str:
    """Returns the preset's counterpart for the network that the settings or their `init` name."""
    if init := settings.get("init"):
        model = load_weights(init).config.get("model", "moe")
    else:
        model = settings.get("model", "moe" if settings.keys() & {*MOE_ONLY, "crop"} else "mender")
    if model in GENERIC_MODELS:
        return {"compact": model, "moe": model, "paper": f"{model}-paper"}.get(preset, preset)
    if preset == "compact" and model == "moe":
        return "moe"
    return "compact" if preset == "moe" and init and model == "mender" else preset


def resolve_recipe(preset: str, settings: Mapping[str, Any]) -> Recipe:
    """Returns a preset with `settings` changed, and with the shape of its `init` if it has one."""
    recipe = resolve_preset(PRESETS, choose_preset(preset, settings), settings)
    if recipe.specialist:
        specialist = load_plain(recipe.specialist)
        if not isinstance(specialist, AcoMoe) or len(specialist.experts) > 1:
            raise InputError(
                f"The specialist {recipe.specialist} must be ACO-MoE with one expert. Fit it with "
                "the preset moe."
            )
    shape = _shape_of(recipe.init) if recipe.init else {}
    for name, value in shape.items():
        if name in settings and getattr(recipe, name) != value:
            raise InputError(
                f"The adapter {recipe.init} has {name}={value}, and init keeps its shape; got "
                f"{name}={getattr(recipe, name)}. Drop one of the two settings."
            )
    recipe = dataclasses.replace(recipe, **shape)
    if foreign := sorted(settings.keys() & _foreign_settings(recipe)):
        raise InputError(f"The {recipe.model} network has no {foreign[0]}. Drop that setting.")
    return recipe


def log_recipe(preset: str, recipe: Recipe) -> None:
    """Says where a recipe departs from its preset, and which shape `init` brought."""
    shape = _shape_of(recipe.init) if recipe.init else {}
    log_departures(preset, dataclasses.replace(PRESETS[preset], **shape), recipe)
    if shape:
        listed = ", ".join(f"{name}={value}" for name, value in shape.items())
        log.info("The shape is that of %s: %s.", recipe.init, listed)


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must share. `init` is known by its weights, wherever they lie."""
    settings = {k: v for k, v in vars(recipe).items() if k not in _foreign_settings(recipe)}
    return settings | {"init": recipe.init and load_weights(recipe.init).hash}


def _foreign_settings(recipe: Recipe) -> tuple[str, ...]:
    if recipe.model == "mender":
        return (*MOE_ONLY, *GENERIC_ONLY, "crop")
    if recipe.model == "moe":
        return (*MENDER_ONLY, *GENERIC_ONLY)
    return (*MOE_ONLY, *MENDER_ONLY, *ADAPTERS_ONLY)


def _shape_of(source: str) -> dict[str, Any]:
    shape = dict(vars(load_plain(source).shape))
    shape.pop("masks", None)
    return shape | {"model": load_weights(source).config.get("model", "moe")}


def build_generic(recipe: Recipe, seed: int) -> Generic:
    """Returns a generic restorer before its first update."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        if recipe.init:
            return load_plain(recipe.init)
        return Generic(recipe.model, GenericShape(recipe.width, recipe.blocks))


def build_mender(recipe: Recipe, seed: int, size: Sequence[int], masks: bool) -> Mender:
    """Returns the Mender before its first update, for frames up to `size`."""
    side = recipe.side if recipe.init else min(recipe.side, *size)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        net = Mender(MenderShape(recipe.widths, side, recipe.detail, masks))
    if recipe.init:
        net.load_state_dict(load_plain(recipe.init).state_dict())
        net.forget_foreign()
    return net


def build_net(recipe: Recipe, seed: int, num_tasks: int) -> AcoMoe:
    """Returns the network before its first update, and leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        if recipe.init:
            return load_plain(recipe.init)
        specialist = load_plain(recipe.specialist) if recipe.specialist else None
        return AcoMoe(recipe.architecture, num_tasks if recipe.task_heads else 1, specialist)


def load_plain(source: str) -> Any:
    """Loads a trained network to build on. Its monitor would not suit the result."""
    net = load_net(load_weights(source))
    if isinstance(net, AcoMoe) and (net.mask_heads > 1 or net.specialist):
        raise InputError(
            f"{source} has task heads or a specialist, so it cannot be built on. Name an adapter "
            "that has neither."
        )
    net.monitor = None
    return net
