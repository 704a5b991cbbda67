"""SAM 2.1 (Ravi et al. 2024) as a segmenter and a tracker, through `transformers`."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.agents.ftr.segments import Tracker
from allweather.compute.devices import autocast, pick_device
from allweather.core.errors import InputError
from allweather.core.imports import require

MODEL = "facebook/sam2.1-hiera-tiny"
SIDE = 1024
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
MIN_IOU = MIN_STABILITY = 0.5
POINTS_PER_PASS = 32


class Sam2:
    """Makes automatic masks from a grid of points, and follows masks with SAM 2's memory.

    Args:
        model: Its name on the Hugging Face Hub, or a folder.
        points: How many prompts lie along each side of a frame.
        device: auto, cpu, cuda or cuda:N.
    """

    def __init__(
        self, model: str = MODEL, points: int = 8, device: str | torch.device = "auto"
    ) -> None:
        self._library = require("transformers", "SAM 2", "use the segmenter colour")
        self._device = pick_device(device)
        try:
            self._image, self._video = (
                kind.from_pretrained(model, use_safetensors=True).to(self._device).eval()
                for kind in (self._library.Sam2Model, self._library.Sam2VideoModel)
            )
        except OSError as error:
            raise InputError(
                f"SAM 2 could not be fetched from {model}. Check the connection, or use the "
                "segmenter colour."
            ) from error
        centres = (torch.arange(points, device=self._device) + 0.5) * SIDE / points
        self._grid = torch.cartesian_prod(centres, centres)

    @torch.inference_mode()
    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """Returns the (N, H, W) masks that it is sure of, and that hold as the threshold moves."""
        found = []
        with autocast(self._device):
            embeddings = self._image.get_image_embeddings(self._pixels(frame))
            for points in self._grid.split(POINTS_PER_PASS):
                output = self._image(
                    input_points=points[None, :, None], image_embeddings=embeddings
                )
                logits = output.pred_masks.flatten(0, 2).float()
                stability = (logits > 1).sum((1, 2)) / (logits > -1).sum((1, 2))
                is_good = (output.iou_scores.flatten() > MIN_IOU) & (stability > MIN_STABILITY)
                found.append(_to_masks(logits, frame)[is_good.cpu().numpy()])
        return np.concatenate(found)

    @torch.inference_mode()
    def track(self, frame: np.ndarray, masks: np.ndarray) -> Tracker:
        """Starts a memory with these masks, and returns what finds their union in later frames."""
        session = self._library.Sam2VideoInferenceSession(
            inference_device=self._device,
            inference_state_device=self._device,
            video_storage_device=self._device,
            dtype=torch.float32,
        )
        prompts = F.interpolate(torch.tensor(masks)[:, None].float(), SIDE, mode="bilinear") >= 0.5
        for number, prompt in enumerate(prompts):
            session.add_mask_inputs(session.obj_id_to_idx(number), 0, prompt[None])
        session.obj_with_new_inputs = list(range(len(masks)))

        @torch.inference_mode()
        def follow(frame: np.ndarray) -> np.ndarray:
            with autocast(self._device):
                logits = self._video(session, frame=self._pixels(frame)).pred_masks
            return np.asarray(_to_masks(logits[:, 0].float(), frame).any(0))

        follow(frame)
        return follow

    def _pixels(self, frame: np.ndarray) -> Tensor:
        x = torch.tensor(frame, device=self._device) / 255
        x = (x - x.new_tensor(MEAN)) / x.new_tensor(STD)
        return F.interpolate(x.movedim(-1, 0)[None], SIDE, mode="bilinear")


def _to_masks(logits: Tensor, frame: np.ndarray) -> np.ndarray:
    scaled = F.interpolate(logits[None], frame.shape[:2], mode="bilinear", antialias=True)
    return (scaled[0] > 0).cpu().numpy()
