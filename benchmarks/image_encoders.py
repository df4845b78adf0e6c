"""Image encoders beside transformers and timm: the largest difference in their features, and the time to embed.

Both sides start from JPEG files in memory, so the times include decoding and preprocessing.
"""

import io
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxunlearn as ju
from benchmarks.peers import mend_torchvision
from benchmarks.record import arguments, positive, record
from jaxunlearn.experiment.timing import measure

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small", "google/vit-base-patch16-224")
_SIZES = ((500, 375), (333, 517), (32, 32), (640, 427), (97, 301), (225, 223), (1001, 333), (224, 224))
_BATCH = 8


def photographs(count: int) -> list[bytes]:
    """scikit-learn's two, at odd sizes. Every fifth is grey."""
    originals, files = load_sample_images().images, []
    for number in range(count):
        image = Image.fromarray(originals[number // len(_SIZES) % 2]).resize(_SIZES[number % len(_SIZES)])
        image.convert("L" if number % 5 == 4 else "RGB").save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def own_library(name: str, backend: str = "torchvision") -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
    """Its model, its preprocessing of one image, and its features of a batch."""
    import timm
    import transformers

    if name.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model)), model
    network = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)
    return (
        network,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        lambda batch: network(batch).last_hidden_state[:, 0],
    )


def torch_features(peer: Any, files: list[bytes], batch: int, *, channels_last: bool = False) -> np.ndarray:
    import torch

    _, prepared, features = peer
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pixels = torch.stack(list(pool.map(lambda file: prepared(Image.open(io.BytesIO(file)).convert("RGB")), files)))
    with torch.inference_mode():
        return torch.cat([features(part.contiguous(memory_format=layout)) for part in pixels.split(batch)]).numpy()


def compared(name: str, files: list[bytes], repeats: int) -> dict[str, Any]:
    import torch

    encoder, peer, is_resnet = ju.pretrained.load(name), own_library(name), name.startswith("timm/")
    calls: dict[str, Callable[[], np.ndarray]] = {
        "ours": partial(encoder.embed, files),
        "batches": partial(torch_features, peer, files, _BATCH),
        "one at a time": partial(torch_features, peer, files, 1),
    }
    if is_resnet:
        (last := own_library(name))[0].to(memory_format=torch.channels_last)
        calls["channels last"] = partial(torch_features, last, files, _BATCH, channels_last=True)
    timings = measure({label: partial(lambda call, _: call(), call) for label, call in calls.items()}, repeats=repeats)
    ours, quickest = timings.pop("ours"), min(timings, key=lambda label: timings[label].median)
    figures = {
        "model": name,
        "largest_difference": float(np.abs(ours.value - timings["batches"].value).max()),
        "ours": ours.as_json(),
        "torch": {label: timing.as_json() for label, timing in timings.items()},
        "quickest": quickest,
        "speed_up": timings[quickest].median / ours.median,
    }
    if not is_resnet:
        pillow = torch_features(own_library(name, "pil"), files, _BATCH)
        figures["difference_from_pillow"] = float(np.abs(ours.value - pillow).max())
    print(json.dumps(figures), flush=True)
    return figures


def saved_tiny(folder: str) -> str:
    import transformers

    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    processor = {"image_processor_type": "BitImageProcessor", "size": 32, "crop_size": 28}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def main() -> None:
    parser = arguments(__doc__, "image_encoders", repeats=3)
    parser.add_argument("--images", type=positive, default=16)
    parser.add_argument("--tiny", action="store_true", help="a small random model, in place of the real ones")
    options = parser.parse_args()
    mend_torchvision()
    files = photographs(options.images)
    with tempfile.TemporaryDirectory() as folder:
        if options.tiny:
            models = [compared(saved_tiny(folder), files, options.repeats) | {"model": "a small random DINOv2"}]
        else:
            models = [compared(name, files, options.repeats) for name in MODELS]
    figures = {"images": len(files), "batch": _BATCH, "models": models}
    record(options.out, figures, "torch", "torchvision", "transformers", "timm", "pillow")


if __name__ == "__main__":
    main()
