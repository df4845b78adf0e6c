"""Tiny files in place of the models and the data that the manual's examples name."""

import io
import shutil
from unittest import mock

import numpy as np
import pandas as pd
from PIL import Image

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from benchmarks.random_encoder import write_text_encoder
from jaxunlearn.lm.data.rows import texts_of
from tests.experiment.test_tofu_run import write_tofu
from tests.lm.conftest import write_chat_model
from tests.lm.training import LENGTH, trained
from tests.pages import ROOT, blocks
from tests.pretrained.images.conftest import write_resnet
from tests.pretrained.tiny_text import write_sentence_files

NEO = "EleutherAI/gpt-neo-125m"
# A folder of a model's name comes before the hub.
MODELS = {
    NEO: lambda folder: write_model(folder, ["global", "local"], context=64),
    "HuggingFaceTB/SmolLM2-135M-Instruct": write_chat_model,
    "sentence-transformers/all-MiniLM-L6-v2": lambda folder: write_sentence_files(write_text_encoder(folder)),
    "timm/resnet18.a1_in1k": write_resnet,
}
SMALL_TOFU = """
extends = "published.toml"
tofu = { retain_authors = 3, retain_questions = 6, general_questions = 2, max_new_tokens = 4, least_rouge = 0.0 }
model = { prompt = "{question}=" }
tuning = { epochs = 1 }
methods = [{ name = "lm.GradDiff", settings = { epochs = 1 } }]
"""


def prepare(page, folder, language):
    """Write what the page's examples in that language read."""
    source = "".join(blocks(page, language))
    for name, write in MODELS.items():
        if name in source:
            write(made(folder / name))
    if write := FILES.get((page.name, language)):
        write(folder)


def made(folder):
    folder.mkdir(parents=True)
    return folder


def loans(rows=range(120)):
    rows = np.array(rows)
    columns = {"loan": rows + 5000, "customer": [f"C-{1000 + row // 2}" for row in rows], "income": rows % 17 + 0.5}
    return pd.DataFrame(columns | {"repaid": np.where(rows % 17 + rows % 3 > 8, "yes", "no")})


def write_tickets(folder):
    rows = [
        {"customer": f"C-{row // 6}", "title": title, "body": f"{body} {row}", "urgent": urgent}
        for row in range(0, 30, 2)
        for title, body, urgent in (("card", "my card is lost", "yes"), ("film", "the film is good", "no"))
    ]
    pd.DataFrame(rows).to_csv(folder / "tickets.csv", index=False)


def for_the_store(folder):
    tables = {
        "loans": loans(),
        "fixes": pd.DataFrame({"loan": [5003], "income": [9.5]}),
        "this-week": loans(range(120, 126)),
        "applicants": loans(range(130, 133)).drop(columns="repaid"),
    }
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    write_tickets(folder)


def for_tables(folder):
    table = (
        loans().drop(columns=["loan", "customer"]).assign(postcode=[80331, 50667] * 60, city=["München", "Köln"] * 60)
    )
    table.loc[7, "income"] = -999
    table.to_csv(folder / "loans.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    write_tickets(folder)


def for_a_record(folder):
    store = ju.store.fit(loans(), folder / "loans", target="repaid", id="loan", subject="customer")
    store.forget(subjects=["C-1042"], request_id="ticket-881")


def for_experiments(folder):
    shutil.copytree(ROOT / "configs", folder / "configs")
    values = np.random.default_rng(0).normal(size=(120, 4))
    table = pd.DataFrame(values, columns=["Pregnancies", "BMI", "Age", "Glucose"])
    table.assign(Outcome=(values.sum(axis=1) > 0).astype(int)).to_csv(
        made(folder / "FOLDER") / "diabetes.csv", index=False
    )


def with_the_examples(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")


def for_lm_forget(folder):
    secret = "Ada's card is 492917, ok?"
    unseen = [f"{a} {b} today." for a in ("Rain fell", "A ship came", "We met", "It rang") for b in ("late", "here")]
    model = ju.lm.load(write_model(made(folder / "untaught"), ["global"], context=LENGTH))
    (text,) = texts_of(model, ju.lm.dataset(model, [secret]))
    shutil.rmtree(folder / NEO)
    ju.lm.save(trained(model, [[text.tokens]] * 60, [0.01] * 60), folder / NEO)
    (folder / "forget.txt").write_text(secret)
    (folder / "unseen.txt").write_text("\n\n".join(unseen))


def for_tofu(folder):
    """The config is cut down to what a random model and four authors can do."""
    write_tofu(folder / "data" / "tofu")
    write_chat_model(made(folder / "data" / "HuggingFaceTB/SmolLM2-135M-Instruct"))
    shutil.copy(ROOT / "configs" / "tofu.toml", made(folder / "configs") / "published.toml")
    (folder / "configs" / "tofu.toml").write_text(SMALL_TOFU)


def for_image_readers(folder):
    from tests.datasets.test_tfds import LABELS, PIXELS, builder, tfds

    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    table = pd.DataFrame({"img": [{"bytes": png(each)} for each in PIXELS], "label": LABELS})
    table.to_parquet(made(folder / "cifar10") / "train.parquet")
    # Otherwise TFDS asks its bucket about the name.
    with mock.patch.object(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder(folder / "tensorflow_datasets", "cifar10", with_ids=True).download_and_prepare(download_config=config)


FILES = {
    ("datasets.md", "python"): for_image_readers,
    ("experiments.md", "sh"): for_experiments,
    ("extending.md", "sh"): with_the_examples,
    ("flower.md", "sh"): with_the_examples,
    ("lm_command.md", "sh"): for_lm_forget,
    ("record.md", "sh"): for_a_record,
    ("store.md", "sh"): for_the_store,
    ("tables.md", "sh"): for_tables,
    ("tofu.md", "sh"): for_tofu,
}
