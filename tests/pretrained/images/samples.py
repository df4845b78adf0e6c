"""Random images."""

import io

import numpy as np
from PIL import Image

SIZES = [(37, 53), (90, 41), (7, 5), (32, 32), (1, 1), (131, 200)]


def pixels(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def odd_images():
    return [Image.fromarray(pixels(*size, 3)) for size in SIZES]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
