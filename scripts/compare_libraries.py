"""Times each operator beside its nearest counterparts in other libraries, on one thread.

Run it in a scratch environment that also has albumentations, imagecorruptions and kornia, since
they bring in OpenCV. Every call takes one uint8 frame and returns one. The counterparts do like
work at a like strength, but not by the same formulas.
"""

import warnings
from functools import partial

import albumentations as A
import cv2
import imagecorruptions
import numpy as np
import torch
from kornia import augmentation as K

import allweather as aw
from allweather.core.machine import keep_freed_memory, seconds_per_call
from allweather.corruptions.generator import GeneratedClips


def counterparts(scale):
    """For each operator: its name in imagecorruptions, and its transforms in the other two."""
    blur, disc = round(12 * scale) | 1, round(4 * scale)
    side = round(21 * scale)
    return {
        "rain": (None, A.RandomRain, partial(K.RandomRain, number_of_drops=(300, 300))),
        "snow": ("snow", A.RandomSnow, K.RandomSnow),
        "haze": ("fog", A.RandomFog, None),
        "motion_blur": (
            "motion_blur",
            partial(A.MotionBlur, blur_limit=(blur, blur)),
            partial(K.RandomMotionBlur, blur, 180.0, 0.0),
        ),
        "gaussian_noise": ("gaussian_noise", A.GaussNoise, K.RandomGaussianNoise),
        "low_light": (None, lambda p: A.Compose([A.RandomGamma(p=p), A.GaussNoise(p=p)]), None),
        "jpeg": ("jpeg_compression", partial(A.ImageCompression, "jpeg", (34, 34)), K.RandomJPEG),
        "defocus_blur": ("defocus_blur", partial(A.Defocus, radius=(disc, disc)), None),
        "frost": ("frost", None, None),
        "occlusion_patch": (
            None,
            partial(A.CoarseDropout, (1, 1), (side, side), (side, side)),
            K.RandomErasing,
        ),
        "saturation": (None, A.HueSaturationValue, partial(K.RandomSaturation, (3.0, 3.0))),
        "shadow": (None, A.RandomShadow, K.RandomPlasmaShadow),
        "shot_noise": ("shot_noise", A.ShotNoise, None),
        "glare": (None, A.RandomSunFlare, K.RandomGaussianIllumination),
        "lens_dirt": ("spatter", partial(A.Spatter, mode="mud"), None),
        "exposure": ("brightness", A.RandomBrightnessContrast, K.RandomBrightness),
        "camera_shake": (None, A.Rotate, partial(K.RandomAffine, 3.0, (0.04, 0.04))),
    }


def through_kornia(transform, frame):
    x = transform(torch.from_numpy(frame).permute(2, 0, 1)[None] / 255)
    return (255 * x[0]).clamp(0, 255).byte().permute(1, 2, 0).contiguous().numpy()


def milliseconds(call):
    try:
        return f"{1e3 * seconds_per_call(call, 0.2):.2f}"
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return "fails"


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    keep_freed_memory()
    print("size,operator,allweather,imagecorruptions,albumentations,kornia")
    for size in ((84, 84), (720, 1280)):
        frame = np.ascontiguousarray(GeneratedClips("test").open(0, size)(0))
        for name, (theirs, album, kornia) in counterparts(size[0] / 84).items():
            if name == "motion_blur" and size[0] > 84:
                kornia = None  # its direct convolution would take minutes
            calls = [
                partial(aw.Stream(name, 0), frame),
                theirs and partial(imagecorruptions.corrupt, frame, 3, theirs),
                album and partial(album(p=1), image=frame),
                kornia and partial(through_kornia, kornia(p=1), frame),
            ]
            cells = [milliseconds(call) if call else "" for call in calls]
            print(f"{size[0]}p", name, *cells, sep=",", flush=True)


if __name__ == "__main__":
    main()
