"""Fine-tuned classifiers: DistilBERT forgets rows and goes back to transformers; shards of LoRA adapters on BANKING77.

The settings were fixed beforehand. With no --data, both parts run on a tiny random BERT and generated sentences.

Run: python -m benchmarks.fine_tuned --data FOLDER
"""

import itertools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxunlearn as ju
from benchmarks import banking77
from benchmarks.duel import accuracy
from benchmarks.peers import mend_torchvision
from benchmarks.random_encoder import write_text_encoder
from benchmarks.record import RESULTS, arguments, positive, record
from jaxunlearn.core.data.hashing import hash_weights
from jaxunlearn.experiment.timing import timed

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RANK, RATE, BATCH_SIZE, MOST_STEPS = 8, 2e-3, 16, 60
_THINGS = ("film", "plot", "cast", "score", "ending", "script", "pace", "dialogue")
_OPINIONS = (
    "moving",
    "dull",
    "a delight",
    "a mess",
    "sharp",
    "tiresome",
    "fine",
    "odd",
    "slow",
    "warm",
    "thin",
    "bold",
)
_FRAMES = ("The {} is {}.", "I found the {} {}.")


def sentences() -> list[str]:
    made = [frame.format(*words) for frame in _FRAMES for words in itertools.product(_THINGS, _OPINIONS)]
    return np.random.default_rng(0).permutation(made).tolist()


def round_trip(name: str | Path, scratch: Path, steps: int) -> dict[str, Any]:
    """The rows are generated, and their labels are the model's own."""
    model, texts = ju.pretrained.classifier(name), sentences()
    rows = ju.Dataset(texts, model.predict(texts))
    data, validation, test = rows[:64], rows[64:128], rows[128:]
    method = ju.deep.NegGradPlus(batch_size=BATCH_SIZE, max_steps=steps)
    result = ju.unlearn(model, data, ju.Request.rows(range(8)), method, validation=validation, throw=False)
    ju.pretrained.save(result.model, scratch / "forgotten")
    figures: dict[str, Any] = {
        "rows": len(data),
        "forgotten": 8,
        "status": result.status,
        "guarantee": str(result.guarantee),
    }
    figures |= {"seconds": result.seconds, "diagnostics": dict(result.diagnostics), "test_rows": len(test)}
    for when, each, folder in (("before", model, name), ("after", result.model, scratch / "forgotten")):
        figures[when] = {
            "forget_loss": float(ju.audit.per_sample_loss(each, data[:8]).mean()),
            "test_loss": float(ju.audit.per_sample_loss(each, test).mean()),
            "test_agreement": accuracy(each, test),
            "logit_gap": gap_to_transformers(each, folder, texts) if name == SST2 else None,
        }
    return figures | {"logit_change": float(np.abs(result.model.logits(texts) - model.logits(texts)).max())}


def gap_to_transformers(model: ju.Model, folder: str | Path, texts: list[str]) -> float:
    mend_torchvision()
    import transformers

    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval().requires_grad_(False)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return float(np.abs(theirs(**inputs).logits.numpy() - model.logits(texts)).max())


def sharded(name: str | Path, data: ju.Dataset, test: ju.Dataset, scratch: Path, shards: int, epochs: int) -> Any:
    classes = sorted(set(data.y))

    def build(key: jax.Array) -> ju.Model:
        return ju.pretrained.classifier(name, classes=classes, lora_rank=RANK, key=key)

    recipe = ju.Recipe(build, _optimizer, epochs=epochs, batch_size=BATCH_SIZE)
    folder, figures = scratch / "ensemble", dict[str, Any]()
    figures["fit_seconds"], ensemble = timed(lambda: ju.sisa.fit(recipe, data, shards=shards, checkpoints=folder))
    result = ju.unlearn(ensemble, data, ju.Request.rows(data.ids[:1]))
    left = result.data
    reordered = ju.Dataset(left.x[::-1], left.y[::-1], ids=left.ids[::-1])
    figures["refit_seconds"], fresh = timed(lambda: ju.sisa.fit(recipe, reordered, shards=shards))
    seconds, single = timed(lambda: ju.train(recipe, left))
    return figures | {
        "classes": len(classes),
        "rows": len(data),
        "test_rows": len(test),
        "settings": {"shards": shards, "epochs": epochs, "rank": RANK, "rate": RATE, "batch_size": BATCH_SIZE},
        "accuracy": accuracy(result.model, test),
        "request_seconds": result.seconds,
        "guarantee": str(result.guarantee),
        "equals_a_fresh_fit": hash_weights(result.model) == hash_weights(fresh) != hash_weights(ensemble),
        "folder_bytes": sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()),
        "base_bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(single.state)),
        "one_adapter": {"accuracy": accuracy(single, test), "seconds": seconds},
    }


def _optimizer(steps: int) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(RATE, 0.0, steps)))


def intents(folder: Path, every: int) -> list[ju.Dataset]:
    """The training rows and the test rows of every so many intents, in alphabetical order."""
    parts = [ju.Dataset(*banking77.read(folder, part)) for part in ("train", "test")]
    return [part[np.isin(part.y, np.unique(parts[0].y)[::every])] for part in parts]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="the folder that holds banking77/")
    parser.add_argument("--every", type=positive, default=4, help="take every so many of BANKING77's intents")
    parser.add_argument("--shards", type=positive, default=4)
    parser.add_argument("--epochs", type=positive, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        if args.data is None:
            tuned, encoder, steps = scratch / "tuned", write_text_encoder(scratch / "encoder"), 2
            ju.pretrained.save(ju.pretrained.classifier(encoder, classes=2, max_tokens=16), tuned)
            rows = ju.Dataset(texts := sentences(), [text.split()[0] for text in texts])
            cases: Any = tuned, tuned, rows[:64], rows[64:]
        else:
            steps, cases = MOST_STEPS, (SST2, banking77.MINI_LM, *intents(args.data, args.every))
        figures = {"round_trip": round_trip(cases[0], scratch, steps)}
        print(figures, flush=True)
        figures["sharded"] = sharded(cases[1], cases[2], cases[3], scratch, args.shards, args.epochs)
        print(figures["sharded"])
    out = args.out or RESULTS / f"fine_tuned{'' if args.data else '_generated'}.json"
    record(out, figures, *(["transformers"] if args.data else []))


if __name__ == "__main__":
    main()
