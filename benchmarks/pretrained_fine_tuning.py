"""The alternative to an exact head: fine-tune the whole encoder on BANKING77 in PyTorch, and again at each request."""

import math
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.banking77 import MINI_LM, read
from benchmarks.peers import mend_torchvision
from benchmarks.record import arguments, positive, record

BATCH, RATE = 32, 3e-4


def main() -> None:
    parser = arguments(__doc__, "pretrained_fine_tuning", data="banking77/")
    parser.add_argument("--epochs", type=positive, default=5)
    options = parser.parse_args()
    mend_torchvision()
    import torch
    import transformers

    (texts, labels), (test_texts, test_labels) = read(options.data, "train"), read(options.data, "test")
    classes, y = np.unique(labels, return_inverse=True)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINI_LM)
    encoder = transformers.AutoModel.from_pretrained(MINI_LM)
    head = torch.nn.Linear(encoder.config.hidden_size, len(classes))

    def logits(batch: list[str]) -> Any:
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        mask = tokens["attention_mask"][..., None]
        return head((encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))

    start, steps = perf_counter(), options.epochs * math.ceil(len(texts) / BATCH)
    groups = [{"params": encoder.parameters()}, {"params": head.parameters(), "lr": 10 * RATE}]
    optimizer = torch.optim.AdamW(groups, lr=RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    lengths, random = np.array([len(ids) for ids in tokenizer(texts)["input_ids"]]), np.random.default_rng(0)
    encoder.train()
    for _ in range(options.epochs):
        for rows in _batches(lengths, random):
            torch.nn.functional.cross_entropy(logits([texts[row] for row in rows]), torch.tensor(y[rows])).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    seconds = perf_counter() - start

    encoder.eval()
    with torch.inference_mode():
        chosen = torch.cat([logits(test_texts[at : at + 64]) for at in range(0, len(test_texts), 64)]).argmax(1)
    accuracy = float(np.mean(classes[chosen.numpy()] == test_labels))
    print(f"{accuracy:.2%} after {options.epochs} epochs, in {seconds:.0f} s")
    figures = {"encoder": MINI_LM, "epochs": options.epochs, "accuracy": accuracy, "seconds": seconds}
    record(options.out, figures, "torch", "transformers")


def _batches(lengths: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    """Of rows of like length, so that little time goes on padding."""
    order = np.argsort(lengths + random.uniform(0, 2, len(lengths)))
    return [order[at : at + BATCH] for at in random.permutation(range(0, len(order), BATCH))]


if __name__ == "__main__":
    main()
