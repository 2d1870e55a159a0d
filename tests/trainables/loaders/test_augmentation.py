import numpy as np
import pytest
import torch
from scipy.ndimage import affine_transform
from torchvision.transforms.v2 import functional as TF

from trainables.loaders import augmentation
from trainables.loaders.augmentation import (
    apply_train_transform,
    sample_affine_params,
    sample_color_params,
    sample_crop_params,
)
from trainables.runtime.device import upload_arrays
from trainables.settings import TrainingSettings

JITTER_FUNCTIONS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


def transform_on_cpu(pixels, arrays):
    return apply_train_transform(pixels, upload_arrays(arrays, torch.device("cpu")))


@pytest.mark.parametrize(("image_size", "crop", "kernel_size", "batch_size"), [(32, False, 3, 80), (224, True, 23, 12)])
def test_batched_transforms_match_torchvision_per_image(image_size, crop, kernel_size, batch_size):
    settings, rng = TrainingSettings(image_size=image_size, crop=crop, invert=0.3), np.random.default_rng(image_size)
    pixels = torch.from_numpy(rng.integers(0, 256, (batch_size, *[settings.stored_size] * 2, 3), dtype=np.uint8))
    pixels[0] = pixels[0, ..., :1]  # gray, where the hue is undefined
    crop_params, color_params = (
        sample_crop_params(rng, batch_size, settings),
        sample_color_params(rng, batch_size, settings),
    )
    weak, strong = (
        transform_on_cpu(pixels, crop_params.to_arrays(image_size)),
        transform_on_cpu(pixels, crop_params.to_arrays(image_size) | color_params.to_arrays(image_size)),
    )
    for index in range(batch_size):
        image = TF.to_dtype(pixels[index].permute(2, 0, 1), torch.float32, scale=True)
        torch.testing.assert_close(
            augmentation.apply_eval_transform(pixels[index : index + 1], image_size)[0],
            TF.center_crop(image, [image_size]),
        )
        image = TF.crop(image, crop_params.top[index], crop_params.left[index], image_size, image_size)
        image = TF.hflip(image) if crop_params.flip[index] else image
        torch.testing.assert_close(weak[index], image)
        image = TF.invert(image) if color_params.invert[index] else image
        for operation in color_params.order[index]:
            image = JITTER_FUNCTIONS[operation](image, float(color_params.jitter[index, operation]))
        image = TF.rgb_to_grayscale(image, 3) if color_params.grayscale[index] else image
        image = (
            TF.gaussian_blur(image, kernel_size, float(color_params.sigma[index]))
            if color_params.sigma[index]
            else image
        )
        torch.testing.assert_close(strong[index], image, rtol=0, atol=2e-5)


def test_sampled_params_have_documented_probabilities_and_ranges():
    settings, rng = TrainingSettings(augment_strength=0.5, invert=0.1), np.random.default_rng(0)
    color_params, crop_params = sample_color_params(rng, 20_000, settings), sample_crop_params(rng, 20_000, settings)
    is_applied = [
        color_params.invert,
        color_params.jitter[:, 0] != 1,
        color_params.grayscale,
        color_params.sigma > 0,
        crop_params.flip,
    ]
    assert [mask.mean() for mask in is_applied] == pytest.approx([0.1, 0.8, 0.2, 0.5, 0.5], abs=0.015)
    assert color_params.jitter.min(0) == pytest.approx([0.6, 0.6, 0.6, -0.1], abs=0.001)
    assert color_params.jitter.max(0) == pytest.approx([1.4, 1.4, 1.4, 0.1], abs=0.001)
    assert len({tuple(order) for order in color_params.order}) == 24
    assert (crop_params.top.min(), crop_params.left.max(), settings.stored_size) == (0, 32, 256)


def test_affine_transform_matches_scipy_and_is_blurred():
    rng = np.random.default_rng(0)
    pixels, affine_params = (
        torch.from_numpy(rng.integers(0, 256, (5, 32, 32, 3), np.uint8)),
        sample_affine_params(rng, 5),
    )
    images = pixels.permute(0, 3, 1, 2) / 255
    for image, actual, matrix, sigma in zip(
        images,
        transform_on_cpu(pixels, affine_params.to_arrays(32)),
        affine_params.matrix,
        affine_params.sigma,
        strict=True,
    ):
        row_major_matrix, center = matrix[::-1, ::-1], np.full(2, 15.5)
        planes = [
            affine_transform(plane, row_major_matrix, center - row_major_matrix @ center, order=1, mode="nearest")
            for plane in image.numpy()
        ]
        expected = TF.gaussian_blur(torch.from_numpy(np.stack(planes)), 3, float(sigma))
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
    assert (sample_affine_params(rng, 5000).matrix - np.eye(2)).std() == pytest.approx(0.1, abs=0.003)
