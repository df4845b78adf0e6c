"""Images, and a tiny ResNet in timm's format with the plain PyTorch that runs it."""

import io
import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

SIZES = [(37, 53), (90, 41), (7, 5), (32, 32), (1, 1), (131, 200)]
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.25]


def pixels(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def odd_images():
    return [Image.fromarray(pixels(*size, 3)) for size in SIZES]


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resnet_config(architecture="resnet18", **pretrained):
    settings = {"input_size": [3, 36, 36], "crop_pct": 0.9, "interpolation": "bicubic", "mean": MEAN, "std": STD}
    arguments = {"layers": [1, 2, 1, 1], "channels": [4, 4, 6, 8]}
    return {"architecture": architecture, "model_args": arguments, "pretrained_cfg": settings | pretrained}


def torch_resnet(torch, folder, architecture, images):
    """The features of a random network, whose weights are drawn as it runs and then saved in the folder."""
    functional, rng, weights = torch.nn.functional, np.random.default_rng(0), {}
    config, deep = resnet_config(architecture), architecture.endswith("d")

    def drawn(name, low, high, *shape):
        weights[name] = rng.uniform(low, high, shape).astype(np.float32)
        return torch.tensor(weights[name])

    def layer(x, conv, norm, width, size, stride=1):
        limit = (4 / (x.shape[1] * size**2)) ** 0.5
        kernel = drawn(f"{conv}.weight", -limit, limit, width, x.shape[1], size, size)
        mean, bias = (drawn(f"{norm}.{name}", -0.3, 0.3, width) for name in ("running_mean", "bias"))
        variance, scale = (drawn(f"{norm}.{name}", 0.5, 1.5, width) for name in ("running_var", "weight"))
        weights[f"{norm}.num_batches_tracked"] = np.array(7)
        return functional.batch_norm(functional.conv2d(x, kernel, None, stride, size // 2), mean, variance, scale, bias)

    def block(x, at, width, stride):
        if architecture.startswith("resnet18"):
            y = layer(x, f"{at}.conv1", f"{at}.bn1", width, 3, stride).relu()
            y = layer(y, f"{at}.conv2", f"{at}.bn2", width, 3)
        else:
            y = layer(x, f"{at}.conv1", f"{at}.bn1", width, 1).relu()
            y = layer(y, f"{at}.conv2", f"{at}.bn2", width, 3, stride).relu()
            y = layer(y, f"{at}.conv3", f"{at}.bn3", 4 * width, 1)
        if x.shape != y.shape and deep:
            x = functional.avg_pool2d(x, stride, ceil_mode=True, count_include_pad=False)
            x = layer(x, f"{at}.downsample.1", f"{at}.downsample.2", y.shape[1], 1)
        elif x.shape != y.shape:
            x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", y.shape[1], 1, stride)
        return (x + y).relu()

    def prepared(image):
        image = image.resize([40 * side // min(image.size) for side in image.size], Image.Resampling.BICUBIC)
        left, top = (round((side - 36) / 2) for side in image.size)
        return (np.asarray(image)[top : top + 36, left : left + 36] / 255 - MEAN) / STD

    x = torch.tensor(np.stack([prepared(image) for image in images])).float().permute(0, 3, 1, 2)
    if deep:
        x = layer(layer(x, "conv1.0", "conv1.1", 32, 3, 2).relu(), "conv1.3", "conv1.4", 32, 3).relu()
    x = layer(x, "conv1.6", "bn1", 64, 3) if deep else layer(x, "conv1", "bn1", 64, 7, 2)
    x = functional.max_pool2d(x.relu(), 3, 2, 1)
    for stage, (count, width) in enumerate(zip(*config["model_args"].values(), strict=True), 1):
        for number in range(count):
            x = block(x, f"layer{stage}.{number}", width, 2 if stage > 1 and not number else 1)
    drawn("fc.weight", -1, 1, 3, x.shape[1]), drawn("fc.bias", -1, 1, 3)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return x.mean((2, 3)).numpy()
