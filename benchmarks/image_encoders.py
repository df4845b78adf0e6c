"""Image encoders beside transformers and timm: the largest difference in their features, and the time to embed.

Both sides start from JPEG files in memory, so the times include decoding and preprocessing.
"""

import io
import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.encoders import Embed, agreement, speed
from benchmarks.peers import mend_torchvision
from benchmarks.record import arguments, positive, record

MODELS = ("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "facebook/dinov2-small", "google/vit-base-patch16-224")
_SIZES = ((500, 375), (333, 517), (32, 32), (640, 427), (97, 301), (225, 223), (1001, 333), (224, 224))


def photographs(count: int) -> list[bytes]:
    """scikit-learn's two, at odd sizes. Every fifth is grey."""
    originals, files = load_sample_images().images, []
    for number in range(count):
        image = Image.fromarray(originals[number // len(_SIZES) % 2]).resize(_SIZES[number % len(_SIZES)])
        image.convert("L" if number % 5 == 4 else "RGB").save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def own_library(name: str, batch: int, *, channels_last: bool = False, backend: str = "torchvision") -> Embed:
    """With its own preprocessing, on as many threads as it has."""
    import timm
    import torch
    import transformers

    layout, in_timm = torch.channels_last if channels_last else torch.contiguous_format, name.startswith("timm/")
    if in_timm:
        model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).to(memory_format=layout).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model = transformers.AutoModel.from_pretrained(name).eval()
        transform = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)

    def prepared(file: bytes) -> Any:
        image = Image.open(io.BytesIO(file)).convert("RGB")
        return transform(image) if in_timm else transform(image, return_tensors="pt")["pixel_values"][0]

    def embed(files: Sequence[bytes]) -> np.ndarray:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, torch.inference_mode():
            pixels = torch.stack(list(pool.map(prepared, files))).contiguous(memory_format=layout)
            outputs = map(model, pixels.split(batch))
            return torch.cat([each if in_timm else each.last_hidden_state[:, 0] for each in outputs]).numpy()

    return embed


def compared(name: str, files: list[bytes], repeats: int) -> dict[str, Any]:
    in_timm = name.startswith("timm/")
    peers = {f"batches of {size}": own_library(name, size) for size in ((8,) if in_timm else (4, 16))}
    if in_timm:
        peers |= {f"channels last, batches of {size}": own_library(name, size, channels_last=True) for size in (2, 8)}
    figures = speed(name, "photographs", peers, files, repeats)
    if not in_timm:
        pillow = agreement(name, "transformers", own_library(name, 1, backend="pil"), files[: len(_SIZES)])
        figures["difference_from_pillow"] = pillow["largest_difference"]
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
    record(options.out, {"models": models}, "torch", "torchvision", "transformers", "timm", "pillow")


if __name__ == "__main__":
    main()
