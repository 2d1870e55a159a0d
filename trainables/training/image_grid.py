"""A grid of a run's negatives, saved as an image for visual inspection."""

import io

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from trainables.feed import GeneratedView
from trainables.methods.contract import Method
from trainables.run_spec import RunSpec
from trainables.runtime.device import upload_array
from trainables.runtime.rng import create_rng

COLUMN_COUNT, MAX_IMAGE_COUNT = 12, 36
TILE_SIZE = 56  # pixels


def render_negatives_grid(method: Method, spec: RunSpec) -> bytes | None:
    """Return a JPEG of generated images, or else of mined images. Return None if the method has mined none."""
    is_mined = method.mined_images()
    if is_mined is None or not is_mined.any():
        return None
    if view := next((view for view in method.views().values() if isinstance(view, GeneratedView)), None):
        return _encode_grid(_generate_images(view, spec.seed, is_mined.device))
    return _encode_grid(_read_mined_images(spec, is_mined))


def _generate_images(view: GeneratedView, seed: int, device: torch.device) -> NDArray[np.uint8]:
    noise = view.sample_noise(create_rng(seed, "sheet"), MAX_IMAGE_COUNT)  # the name decides the noise
    with torch.no_grad():
        images = view.generator(upload_array(noise, device))
    return (images.permute(0, 2, 3, 1) * 255).round().byte().cpu().numpy()


def _read_mined_images(spec: RunSpec, is_mined: Tensor) -> NDArray[np.uint8]:
    with np.load(spec.data.target.index_path) as index:
        # The rows are sorted by image digest, so the first ones are a random sample.
        rows = index["rows"][is_mined.cpu().numpy()][:MAX_IMAGE_COUNT]
    images: NDArray[np.uint8] = np.load(spec.data.target.pixels_path, mmap_mode="r")[rows]
    return images


def _encode_grid(images: NDArray[np.uint8]) -> bytes:
    """Tile N × H × W × 3 bytes on a white background, as a JPEG."""
    from torchvision.utils import make_grid  # slow to import, and most runs have no negatives

    # Each tile gets its own border, because `make_grid` does not pad a single image.
    tiles = [ImageOps.expand(Image.fromarray(image).resize((TILE_SIZE, TILE_SIZE)), 1, "white") for image in images]
    batch = torch.from_numpy(np.array(tiles)).permute(0, 3, 1, 2)
    grid = make_grid(batch, COLUMN_COUNT, padding=0, pad_value=255)
    Image.fromarray(grid.permute(1, 2, 0).numpy()).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return buffer.getvalue()
