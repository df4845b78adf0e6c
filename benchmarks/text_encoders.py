"""Text encoders beside their own libraries: how far their features differ, and how quickly they are made."""

import csv
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from benchmarks import needs
from benchmarks.banking77 import MINI_LM
from benchmarks.encoders import Embed, agreement, speed
from benchmarks.peers import mend_torchvision
from benchmarks.record import RESULTS, arguments, positive, record

DISTILBERT = "distilbert/distilbert-base-uncased"
TEXT_MODELS = (
    MINI_LM,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    DISTILBERT,
    f"{DISTILBERT}-finetuned-sst-2-english",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)
HARD_TEXTS = (
    "",
    " \n\t",
    "  Where is my new CARD?  ",
    "Ça coûte 5 €, naïve ﬁancé ½ 🙂",
    "Где моя новая карта?",
    "我的新卡在哪里？カード",
    "أين بطاقتي الجديدة؟",
    "मेरा कार्ड कहाँ है?",
    "a <pad> [PAD] <mask> [SEP] </s>\0",
    " ".join(f"Payment {number} of £{7 * number} was declined, и снова 再次." for number in range(2000)),
)


def sentence_model(name: str) -> Any:
    """For a checkpoint that has none of its files, it takes the mean over the last layer in transformers."""
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu")


def sorted_batches(model: Any, size: int) -> Embed:
    """Sorted by tokens, which leaves less padding than `encode` does by sorting on characters."""
    import torch

    def embed(texts: Sequence[str]) -> np.ndarray:
        ids = model.tokenizer(list(texts), truncation=True, max_length=model.max_seq_length)["input_ids"]
        order = np.argsort(list(map(len, ids)), kind="stable")
        groups = ([ids[at] for at in order[start : start + size]] for start in range(0, len(ids), size))
        with torch.inference_mode():
            inputs = (dict(model.tokenizer.pad({"input_ids": group}, return_tensors="pt")) for group in groups)
            return torch.cat([model(each)["sentence_embedding"] for each in inputs]).numpy()[np.argsort(order)]

    return embed


def text_speed(name: str, job: str, texts: list[str], sizes: Sequence[int], repeats: int) -> dict[str, Any]:
    model = sentence_model(name).eval()
    peers = {f"PyTorch, sorted batches of {size}": sorted_batches(model, size) for size in sizes}
    return speed(name, job, peers, texts, repeats)


def column(path: Path) -> list[str]:
    csv.field_size_limit(2**24)
    with path.open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


def sample(texts: list[str], count: int) -> list[str]:
    return [texts[at] for at in np.random.default_rng(0).permutation(len(texts))[:count]]


def text_jobs(folder: Path, rows: int) -> Iterator[tuple[str, str, list[str], tuple[int, ...]]]:
    yield MINI_LM, "BANKING77 messages", sample(column(folder / "banking77" / "train.csv"), rows), (32, 128)
    lines = [line for article in column(folder / "text" / "wikitext.csv") for line in article.splitlines()]
    paragraphs = [line for line in lines if len(line.split()) >= 50]
    yield DISTILBERT, "WikiText paragraphs", sample(paragraphs, max(rows // 32, 1)), (1, 4)


def random_bert(folder: Path) -> str:
    from transformers import BertConfig, BertModel, BertTokenizer

    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *ascii_lowercase,
        *(f"##{each}" for each in ascii_lowercase),
    ]
    BertTokenizer({piece: number for number, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "max_position_embeddings": 12}
    BertModel(BertConfig(vocab_size=len(pieces), num_hidden_layers=1, **sizes)).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = arguments(__doc__, repeats=3)
    parser.add_argument("part", choices=("agreement", "speed", "random"), help="random: both, on a tiny random model")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="for speed: the folder with banking77/ and text/")
    parser.add_argument("--rows", type=positive, default=2048, help="short texts to time, and a 32nd as many long ones")
    args = parser.parse_args()
    if args.part == "speed" and args.data is None:
        parser.error("speed needs --data.")
    needs.require(parser, needs.package("sentence_transformers"))
    mend_torchvision()
    with tempfile.TemporaryDirectory() as scratch:
        names: Sequence[str] = TEXT_MODELS if args.part == "agreement" else ()
        jobs = list(text_jobs(args.data, args.rows)) if args.part == "speed" else []
        if args.part == "random":
            names = [random_bert(Path(scratch) / "random-bert")]
            jobs = [(names[0], "generated texts", list(HARD_TEXTS[:-1]), (4,))]
        figures = {
            "agreement": [
                agreement(name, "sentence-transformers", sentence_model(name).encode, HARD_TEXTS) for name in names
            ],
            "speed": [text_speed(*job, args.repeats) for job in jobs],
        }
    record(
        args.out or RESULTS / f"text_encoders_{args.part}.json",
        figures,
        "torch",
        "transformers",
        "sentence-transformers",
    )


if __name__ == "__main__":
    main()
