"""The table of the suite: each benchmark, what it needs, and its arguments at each size."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks import banking77, headlines, needs
from benchmarks.needs import Need

SIZES = ("smoke", "two-core", "accelerator")


@dataclasses.dataclass(frozen=True)
class Piece:
    """
    Attributes:
        name: That of its result file too.
        module: What `python -m` runs. It takes `--out`, and `--data` if it has `files`.
        arguments: For each size that the piece belongs to.
        files: What a data folder must hold.
    """

    name: str
    family: str
    module: str
    arguments: Mapping[str, str]
    headline: Callable[[Any], headlines.Lines]
    files: tuple[str, ...] = ()
    needs: tuple[Need, ...] = ()

    def words(self, size: str, folder: str = "FOLDER") -> list[str]:
        return ["-m", self.module, *self.arguments[size].split(), *(["--data", folder] if self.files else [])]

    def command(self, size: str) -> str:
        return " ".join(["python", *self.words(size)])


def _piece(name: str, family: str, headline: Any, *by_size: str | None, module: str = "", **needed: Any) -> Piece:
    """`by_size` follows SIZES, with None where the piece does not run."""
    arguments = {size: words for size, words in zip(SIZES, by_size, strict=False) if words is not None}
    return Piece(name, family, f"benchmarks.{module or name}", arguments, headline, **needed)


def _curve(axis: str, family: str, *by_size: str) -> Piece:
    own = (f"{axis} --values {words}" for words in by_size)
    return _piece(f"scaling_{axis}", family, headlines.curve, *own, module="scaling")


def _against_torch(network: str, dtype: str) -> Piece:
    words = f"--networks {network} --dtype {dtype} --modes eager compiled --image-steps 100 --no-memory"
    name, needed = f"training_{network}_{dtype}", (needs.torch_beside_jax,)
    return _piece(name, "training", headlines.training, None, None, words, module="training_step", needs=needed)


def _on_data(name: str, family: str, headline: Any, words: str, files: tuple[str, ...], **rest: Any) -> Piece:
    """Real data makes a piece too long for the smoke size, and the accelerator size must do without any."""
    return _piece(name, family, headline, None, words, files=files, **rest)


def _deep(folder: str, name: str, seeds: str, files: tuple[str, ...]) -> Piece:
    return _on_data(name, "deep", headlines.deep, f"{folder}/{name}.toml --seeds {seeds}", files, module="deep")


def _poisoning(folder: str, name: str, words: str) -> Piece:
    return _on_data(name, "deep", headlines.poisoning, f"{folder}/{name}.toml {words}", _CIFAR, module="poisoning")


def _text_encoders(part: str, *by_size: str | None, **rest: Any) -> Piece:
    name, needed = f"text_encoders_{part}", (needs.package("sentence_transformers"), needs.cpu)
    return _piece(name, "pretrained", headlines.text_encoders, *by_size, module="text_encoders", needs=needed, **rest)


def _federated(task: str, files: tuple[str, ...], *needed: Need) -> Piece:
    name = f"federated_{task}"
    return _on_data(name, "federated", headlines.federated, task, files, module="federated", needs=needed)


def _at_scale(family: str, cases: str, smoke: str = "") -> list[Piece]:
    """A piece for each case. At the smoke size they share one, since most of its time goes to imports."""

    def piece(name: str, *by_size: str | None) -> Piece:
        return _piece(f"at_scale_{name}", family, headlines.at_scale, *by_size, module="at_scale")

    each = [piece(case, None, None, f"{case} --size accelerator") for case in cases.split()]
    return [piece(family, f"{smoke} --size smoke"), *each] if smoke else each


_TINY = "--rows 1000 --epochs 2 --repeats 1"
_LARGE = "--rows 200000 --width 512 --epochs 5"
_DREBIN = tuple(
    f"drebin/{name}" for name in ("x_train.npz", "y_train.npy", "x_test.npz", "y_test.npy", "url_columns.npy")
)
_FASHION = tuple(f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1"))
_CIFAR = ("cifar10/train.parquet", "cifar10/test.parquet")
_PASSAGES, _ALICE = ("extraction/forget_32.npy",), ("text/alice.txt",)
_TASKS = tuple(f"text/{name}" for name in ("wikitext.csv", "lambada.csv", "pubmed_qa.csv", "wizard_of_wikipedia.json"))
_NEO = needs.pretrained("EleutherAI/gpt-neo-125m")
_DISTILGPT2, _PYTHIA = needs.pretrained("distilbert/distilgpt2"), needs.pretrained("EleutherAI/pythia-70m")
_PILE = (*_PASSAGES, "extraction/unseen.npy")
_TINY_TOKENIZER = (needs.package("tokenizers"),)
_TORCH = (needs.package("torch"), needs.cpu)
_KRONFLUENCE = (*_TORCH, needs.package("kronfluence"))
_SST2 = needs.pretrained("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
_MINILM = (*_TORCH, needs.package("transformers"), needs.pretrained("sentence-transformers/all-MiniLM-L6-v2"))
_HEADS = tuple(map(needs.pretrained, (*banking77.ENCODERS, "timm/resnet18.a1_in1k")))
_VISION = (*_TORCH, needs.package("transformers"), needs.package("timm"))
_TRANSFORMERS = (*_TORCH, needs.package("transformers"), _NEO)
_SMOL = (needs.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), needs.cpu)
_PEFT = (needs.package("torch"), needs.package("peft"), *_SMOL)

# The quick ones come first, so that an interrupted run has something for every family.
PIECES = (
    _curve(
        "rows", "linear", "400 4000 --repeats 1", "1000 3000 10000 30000 100000 300000", "10000 100000 1000000 3000000"
    ),
    _curve(
        "features", "linear", "5 50 --rows 1000 --repeats 1", "10 30 100 300 1000", "30 100 300 1000 3000 --rows 100000"
    ),
    _curve("parameters", "deep", f"8 64 {_TINY}", "32 128 512", "128 512 2048 4096 --rows 200000"),
    _curve("request", "sisa", f"1 100 {_TINY}", "1 3 10 30 100 300", f"1 3 10 30 100 300 {_LARGE}"),
    _curve("shards", "sisa", f"1 10 {_TINY}", "1 2 4 8 16 32", f"1 4 16 64 {_LARGE}"),
    _curve("devices", "sisa", f"1 16 {_TINY}", "1 2 4 8 16 --epochs 4 --repeats 2", f"1 2 4 8 16 {_LARGE} --repeats 2"),
    _piece("own_loop", "deep", headlines.own_loop, "--rows 1000 3000 --epochs 2 --repeats 1", "", ""),
    _piece(
        "kernels", "training", headlines.kernels, "--size smoke --repeats 1", "--size two-core", "--size accelerator"
    ),
    _piece(
        "federated_generated",
        "federated",
        headlines.duel,
        "--rows 600 --clients 3 --rounds 4 --widths 16 --repeats 1",
        "",
        "--rows 20000 --clients 20 --widths 128 256",
    ),
    _piece(
        "lm_generated",
        "lm",
        headlines.duel,
        "--width 32 --layers 1 --texts 16 --length 16 --steps 150 --repeats 1",
        "",
        "--width 256 --layers 4 --texts 256 --length 128 --steps 2000",
    ),
    _piece(
        "audit_generated",
        "audit",
        headlines.audit_generated,
        "--rows 500 --count 4 --repeats 1",
        "",
        "--rows 10000 --count 32 --width 256 --epochs 20",
    ),
    *_at_scale("deep", "short_retrain sharded_weights influence", "short_retrain sharded_weights influence joint_head"),
    *_at_scale("sisa", "joint_head"),
    *_at_scale("federated", "client_leaves", "client_leaves"),
    *_at_scale("pretrained", "exact_head fine_tuned lora_shards", "exact_head fine_tuned lora_shards"),
    *_at_scale("lm", "span_edit lora_edit routed_adapters", "lora_edit routed_adapters"),
    _piece("audit_forgetting", "audit", headlines.audit_forgetting, None, "", ""),
    _piece(
        "store",
        "store",
        headlines.store,
        "--cases logistic:census:2000 --repeats 1 --replay",
        "--replay",
        "--cases logistic:census:100000 sisa:census:100000 --replay",
        needs=(needs.package("pyarrow"), needs.package("pandas")),
    ),
    _piece(
        "store_kills",
        "store",
        headlines.store_kills,
        "--kills 3 --sisa 0 --rows 600",
        "",
        needs=(needs.package("pyarrow"), needs.package("sklearn"), needs.cpu),
    ),
    _piece(
        "training_own",
        "training",
        headlines.training,
        "--networks own --image-steps 1 --repeats 1 --no-memory",
        "--networks own --no-memory",
        "--networks own --image-steps 100 --no-memory",
        module="training_step",
    ),
    _piece(
        "training_step",
        "training",
        headlines.training,
        "--networks mlp --table-steps 20 --repeats 1 --no-memory",
        "--modes eager compiled",
        needs=(needs.torch_beside_jax,),
    ),
    *(_against_torch(network, dtype) for network in ("mlp", "resnet") for dtype in ("float32", "bfloat16")),
    _piece("first_request", "deep", headlines.first_request, "--networks plain --requests class --repeats 1", "", ""),
    _piece("streaming", "training", headlines.streaming, "--rows 400", "", "", needs=(needs.package("array_record"),)),
    _piece("linear_hostile", "linear", headlines.linear_hostile, None, "", ""),
    _piece("deep_statuses", "deep", headlines.statuses, None, "", ""),
    _piece("linear_scaling", "linear", headlines.linear_scaling, None, "", ""),
    _piece("linear_sweep", "linear", headlines.linear_sweep, "--points 0 --repeats 1", "", ""),
    _piece(
        "linear_objectives", "linear", headlines.linear_objectives, "--rows 1000 --objectives 1 --repeats 1", "", ""
    ),
    _on_data("federated_leaving", "federated", headlines.federated_leaving, "", _FASHION),
    _piece(
        "federated_leaving_digits",
        "federated",
        headlines.federated_leaving,
        "--rounds 2 --seeds 1 --references 1",
        module="federated_leaving",
    ),
    _piece("federated_memory", "federated", headlines.federated_memory, None, "", ""),
    _piece(
        "federated_flower", "federated", headlines.federated_flower, None, "", needs=(needs.package("flwr"), needs.cpu)
    ),
    _on_data("linear_drebin", "linear", headlines.linear_drebin, "", _DREBIN),
    _on_data("linear_classes", "linear", headlines.linear_classes, "", ("banking77/train.csv",), needs=_MINILM),
    _piece(
        "pretrained_generated",
        "pretrained",
        headlines.pretrained_heads,
        "--rows 500 --features 128 --requests 10 --repeats 1",
        "--repeats 1",
        "--repeats 1",
        module="pretrained_heads",
    ),
    _on_data(
        "pretrained_heads",
        "pretrained",
        headlines.pretrained_heads,
        "--requests 1000",
        banking77.FILES,
        needs=_HEADS[:1],
    ),
    _on_data(
        "pretrained_accuracy", "pretrained", headlines.pretrained_accuracy, "", banking77.FILES + _CIFAR, needs=_HEADS
    ),
    _on_data(
        "pretrained_fine_tuning", "pretrained", headlines.pretrained_fine_tuning, "", banking77.FILES, needs=_MINILM
    ),
    _piece("influence_refits", "linear", headlines.influence_refits, None, "", ""),
    _on_data("influence_labels", "deep", headlines.influence_labels, "", _FASHION, needs=_KRONFLUENCE),
    _piece("image_encoders", "pretrained", headlines.image_encoders, "--tiny --repeats 1", "", needs=_VISION),
    _text_encoders("random", "random --repeats 1"),
    _text_encoders("agreement", None, "agreement"),
    _text_encoders("speed", None, "speed --repeats 2", files=("banking77/train.csv", "text/wikitext.csv")),
    _on_data("sisa_drebin", "sisa", headlines.sisa_drebin, "", _DREBIN),
    _on_data("sisa_fashion", "sisa", headlines.sisa_fashion, "", _FASHION),
    _piece("sisa_large_requests", "sisa", headlines.sisa_large_requests, None, "", ""),
    *(
        _on_data(f"sisa_joint_{name}", "sisa", headlines.sisa_joint, words, files, module="sisa_joint")
        for task, options, files in (
            ("mlp", "--repeats 7", _FASHION),
            ("cnn", "--rows 20000 --repeats 2 --seeds 1", _FASHION),
            ("adult", "--repeats 7", ("adult/adult.data",)),
        )
        for name, words in ((task, f"{task} {options}"), (f"{task}_validation", f"{task} --validation"))
    ),
    _on_data("pipelines", "linear", headlines.pipelines, "", ("adult/adult.data", "banking77/train.csv")),
    _piece(
        "pipelines_generated",
        "linear",
        headlines.pipelines,
        "--rows 300 --repeats 1 --tasks short",
        None,
        "--repeats 3 --tasks short",
        module="pipelines",
    ),
    _on_data("sisa_estimators", "sisa", headlines.sisa_estimators, "", ("adult/adult.data", "banking77/train.csv")),
    _piece(
        "sisa_estimators_generated",
        "sisa",
        headlines.sisa_estimators,
        "--rows 300 --seeds 1 --repeats 1",
        None,
        "--seeds 1",
        module="sisa_estimators",
    ),
    _on_data("sisa_routing", "sisa", headlines.sisa_routing, "", ("ml-100k/u.data",)),
    _on_data("fine_tuned", "pretrained", headlines.fine_tuned, "", banking77.FILES, needs=(*_MINILM, _SST2)),
    _piece(
        "fine_tuned_generated", "pretrained", headlines.fine_tuned, "--shards 2 --epochs 1", "", module="fine_tuned"
    ),
    _on_data("audit_references", "audit", headlines.audit_references, "", ("adult/adult.data",), needs=_TORCH),
    _piece("lm_agreement", "lm", headlines.lm_agreement, None, "", needs=(*_TORCH, needs.package("transformers"))),
    _on_data("lm_step", "lm", headlines.lm_step, "", _PASSAGES, needs=_TRANSFORMERS),
    *(
        _on_data(name, "lm", headlines.lm_speed, words, _PASSAGES, module="lm_speed", needs=_TRANSFORMERS)
        for name, words in (("lm_speed", ""), ("lm_speed_passage", "--tokens 200 --texts 1 --batches 32 --repeats 1"))
    ),
    _piece(
        "lm_adapters_records",
        "lm",
        headlines.lm_adapters,
        "records --tiny --people 2 --shards 2 --epochs 1",
        "records",
        module="lm_adapters",
        needs=(needs.package("rouge_score"),),
    ),
    _on_data(
        "lm_adapters_router",
        "lm",
        headlines.lm_router,
        "router",
        ("tofu/full.json",),
        module="lm_adapters",
        needs=(needs.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),),
    ),
    *(
        _on_data(f"lm_lora_{part}", "lm", headline, part, ("tofu/forget01.jsonl.gz",), module="lm_lora", needs=needed)
        for part, headline, needed in (
            ("step", headlines.lm_lora_step, _PEFT),
            ("npo", headlines.lm_lora_request, _SMOL),
            ("default", headlines.lm_lora_request, _SMOL),
        )
    ),
    *(
        _piece(f"{name}_generated", "lm", headline, f"--tiny {words}", module=name, needs=_TINY_TOKENIZER)
        for name, headline, words in (
            ("lm_secrets", headlines.lm_secrets, ""),
            ("lm_secrets_command", headlines.lm_secrets_command, ""),
            ("lm_passages", headlines.lm_passages, "--texts 1"),
        )
    ),
    _piece(
        "lm_recovery_generated",
        "lm",
        headlines.lm_recovery,
        "--tiny --only output_block",
        module="lm_recovery",
        needs=_TINY_TOKENIZER,
    ),
    _on_data("lm_recovery", "lm", headlines.lm_recovery, "", _TASKS[:2], needs=(_PYTHIA, _DISTILGPT2)),
    _on_data("lm_secrets", "lm", headlines.lm_secrets, "", _TASKS[:2], needs=(_DISTILGPT2, _PYTHIA)),
    _on_data("lm_secrets_command", "lm", headlines.lm_secrets_command, "", _TASKS[:2], needs=(_DISTILGPT2,)),
    *(
        _on_data(name, "lm", headlines.lm_passages, words, (*_PILE, *_TASKS[:2]), module="lm_passages", needs=needed)
        for name, words, needed in (
            ("lm_passages", "", (_NEO,)),
            ("lm_passages_small", "EleutherAI/pythia-70m --texts 4 --best-known", (_NEO, _PYTHIA)),
        )
    ),
    _on_data("lm_canary", "lm", headlines.lm_canary, "", _ALICE),
    _on_data("lm_canary_full", "lm", headlines.lm_canary_full, "--time-full", _ALICE, module="lm_canary"),
    *(
        _on_data(
            f"audit_calibration_{task}", "audit", headlines.audit_calibration, task, files, module="audit_calibration"
        )
        for task, files in (("fashion", _FASHION), ("adult", ("adult/adult.data",)))
    ),
    _on_data("audit_requests", "audit", headlines.audit_requests, "", _FASHION),
    *(
        _on_data(
            f"audit_people_{task}", "audit", headlines.audit_people, f"--task {task}", files, module="audit_people"
        )
        for task, files in (("fashion", _FASHION), ("adult", ("adult/adult.data",)))
    ),
    *(
        _on_data(f"rows_{network}{end}", "deep", headlines.rows, network + words, files, module="rows")
        for network, files in (("mlp", _FASHION), ("cnn", _CIFAR))
        for end, words in (("", ""), ("_keep", " --keep 0 0.15 0.3 0.5 --first-seed 100 --seeds 3"))
    ),
    *(
        _on_data(name, "linear", headlines.deep, f"configs/{name}.toml", files, module="deep")
        for name, files in (("drebin", _DREBIN), ("adult", ("adult/adult.data",)), ("diabetes", ("diabetes.csv",)))
    ),
    _deep("benchmarks", "class_removal_fashion", "0 1 2", _FASHION),
    _deep("benchmarks", "row_removal_fashion", "0 1", _FASHION),
    _poisoning("benchmarks", "poisoning_cnn", "--seeds 0"),
    _deep("configs", "class_removal", "0 1 2", _CIFAR),
    _poisoning("configs", "poisoning", "--seeds 0 1 2 --only-default"),
    _deep("configs", "starting_kit", "0", _CIFAR),
    _federated("fashion", _FASHION),
    _federated("cifar10", _CIFAR, needs.pretrained("timm/resnet18.a1_in1k")),
    _on_data(
        "lm_extraction",
        "lm",
        headlines.lm_forget,
        "configs/lm_extraction.toml",
        (*_PILE, *_TASKS),
        module="lm_forget",
        needs=(_NEO,),
    ),
    _on_data(
        "tofu",
        "lm",
        headlines.tofu,
        "configs/tofu.toml",
        ("tofu/full.json",),
        needs=(needs.pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),),
    ),
)
