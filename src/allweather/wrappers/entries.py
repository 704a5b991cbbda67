"""Which entries of an observation are cameras, going by their names and their spaces."""

import enum
import itertools
import re
from collections.abc import Collection, Mapping

import numpy as np
from gymnasium import spaces

from allweather.core.errors import InputError
from allweather.media.frames import MIN_SIDE
from allweather.wrappers.layout import RANGES, readings

# A smaller array is a picture only if its channels, its dtype or its name say so.
_PLAIN_SIDE = 16

_COLOUR = re.compile(r"\b(rgb[ad]?|bgra?|colou?r)\b")
_DEVICE = re.compile(r"\b(cam|\w*camera|webcam|\w*view)s?\b")
_PICTURE = re.compile(r"\b(\w*image|img|pixel|screen|frame|video|pov|vision|gr[ae]y\w*)s?\b")
# Such a device has a colour stream too.
_DEPTH_DEVICE = re.compile(r"\bdepth (cam|camera|sensor)s?\b")
# What is laid out as a picture, and is no camera's view of the scene.
_OTHER_SENSE = re.compile(
    r"\b(\w*depth\w*|disparity|(seg|bit)?mask|seg|segm\w*|semantic|label|normals|tactile|gelsight"
    r"|occupancy|point ?cloud|pcd|xyz|voxel|(auto|mini|cost|height|heat|seg)map)s?\b"
)
# Likewise, unless it is a camera that is named for where it looks.
_OTHER_SUBJECT = re.compile(
    r"\b(normal|\w*flow|touch|lidar|instance|id|position|point|map|grid|(sub)?goal)s?\b"
)
# A camera's picture of the present, or a stored one.
_EITHER = re.compile(r"\b(achieved|target|reference)\b")


class Kind(enum.Enum):
    """What an entry is."""

    CAMERA = enum.auto()
    UNCLEAR = enum.auto()
    OTHER_IMAGE = enum.auto()
    NO_IMAGE = enum.auto()


def choose_cameras(entries: Mapping[str, spaces.Space], given: Collection[str]) -> list[str]:
    """Returns the names of the cameras, which include `given`, or asks where there is doubt."""
    kinds = {
        name: Kind.CAMERA if name in given else kind_of(name, entries[name]) for name in entries
    }
    cameras = [name for name in entries if kinds[name] is Kind.CAMERA]
    unclear = [name for name in entries if kinds[name] is Kind.UNCLEAR]
    others = [name for name in entries if kinds[name] is Kind.OTHER_IMAGE]
    if unclear and cameras:
        raise InputError(
            f"It is unclear whether these entries are cameras: {', '.join(unclear)}. Pass "
            f"cameras={cameras + unclear} if they are, or cameras={cameras} if not."
        )
    if not cameras and (unclear or others):
        raise InputError(
            f"No entry is plainly a camera: {', '.join(unclear + others)} may be depth, labels or "
            f"a map. Choose with cameras={unclear or others}."
        )
    return cameras


def kind_of(name: str, space: spaces.Space) -> Kind:
    """Judges one entry. Its name is its keys joined by "/", or "" for a whole observation.

    >>> rgb = spaces.Box(0, 255, (48, 64, 3), np.uint8)
    >>> [kind_of(name, rgb).name for name in ("depth_camera_rgb", "depth/front", "depth_camera")]
    ['CAMERA', 'OTHER_IMAGE', 'UNCLEAR']
    """
    if isinstance(space, spaces.Sequence):
        kind = kind_of(name, space.feature_space)
        return Kind.UNCLEAR if kind is Kind.CAMERA else kind
    if not isinstance(space, spaces.Box):
        return Kind.NO_IMAGE
    words = name_words(name)
    is_named = any(pattern.search(words) for pattern in (_COLOUR, _DEVICE, _PICTURE))
    by_space = _by_space(space, is_named, is_whole=not name)
    if by_space is Kind.NO_IMAGE:
        return by_space
    return _by_name(words, space.shape) or by_space


def name_words(name: str) -> str:
    """Returns the words of a name in lower case, with spaces between them."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _by_space(space: spaces.Box, is_named: bool, is_whole: bool) -> Kind:
    found = readings(space.shape)
    side = max(map(min, itertools.pairwise(space.shape)), default=0)
    if side < MIN_SIDE:
        is_flattened = is_named and space.dtype == np.uint8 and space.low.size >= _PLAIN_SIDE**2
        return Kind.UNCLEAR if is_flattened else Kind.NO_IMAGE
    has_levels = space.dtype == np.uint8 and space.high.max() == 255
    has_range = (space.low.min(), space.high.max()) in RANGES
    has_colour = any(lengths[3] == 3 and "(" not in axes for axes, lengths in found.items())
    if is_named or has_colour or (found and (has_levels or (is_whole and has_range))):
        return Kind.CAMERA
    if side < _PLAIN_SIDE:
        return Kind.NO_IMAGE
    if is_whole:
        return Kind.CAMERA if found or has_range else Kind.NO_IMAGE
    if has_levels or (
        has_range and len(space.shape) > 2 and any(n % 3 == 0 for n in space.shape if n < side)
    ):
        return Kind.CAMERA
    is_binary = space.dtype.kind != "f" and space.high.max() == 1
    return Kind.UNCLEAR if has_range and not is_binary else Kind.OTHER_IMAGE


def _by_name(words: str, shape: tuple[int, ...]) -> Kind | None:
    """Returns None unless the name speaks against a camera."""
    rest = _DEPTH_DEVICE.sub("camera", words)
    if other := _OTHER_SENSE.search(rest):
        # "rgb_camera/depth" is depth, but "depth_rgb" and a four-channel "rgb_depth" may be more.
        start = 0 if shape[2:] == (4,) else other.end()
        return Kind.UNCLEAR if _COLOUR.search(rest, start) else Kind.OTHER_IMAGE
    if _EITHER.search(rest):
        return Kind.UNCLEAR
    if other := _OTHER_SUBJECT.search(rest):
        # "front_camera/flow" is a flow, but "goal_camera" and "camera_id_2" may be cameras.
        after = rest[other.end() :]
        names_camera = _DEVICE.search(after) or _COLOUR.search(after) or other[0] == "id"
        return Kind.UNCLEAR if names_camera and 3 in shape else Kind.OTHER_IMAGE
    if rest != words and not _COLOUR.search(rest):
        return Kind.UNCLEAR if 3 in shape else Kind.OTHER_IMAGE
    return None
