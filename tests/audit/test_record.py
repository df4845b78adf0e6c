import base64
import dataclasses
import hashlib
import itertools
import json
import re
import shutil
import struct
from datetime import UTC, date, datetime
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxunlearn as ju
from benchmarks.random_decoder import write_model
from jaxunlearn.audit.reporting.figures import People, Provenance, Share
from jaxunlearn.audit.reporting.record import versions
from jaxunlearn.federated.model import first_global_model
from tests.audit.test_report import FULL, MARKUP, PICTURE, Page
from tests.networks import Cnn, images, plain_mlp

EXACT = ju.Guarantee("exact", tolerance=1e-6)
WIDE = "W" * 200
JARGON = re.compile(r"AUC|ε|epsilon|LiRA|RMIA|shadow|holdout|reference|interval|signific|p-value|empirical|weights")


def record(**fields):
    return dataclasses.replace(FULL, **fields).record


def words(record):
    return json.dumps(record.to_dict(), ensure_ascii=False)


def every_record():
    """Each combination of the evidence, with the longest texts and the largest counts."""
    many, time = 10**9, "2026-03-14T09:30:00Z"
    known = Provenance(WIDE, time, time, time, "f" * 64, "f" * 64, many, False, many, True, [WIDE] * 9, versions())
    request = {"deleted_rows": many, "changed_rows": many, "added_rows": many, "classes": [1, 2], "columns": [1, 2]}
    control = dataclasses.replace(FULL.checks[0], detects_original=True)
    options = {
        "verdict": ["leak", "utility_lost", "over_forgotten", "inconclusive", "no_leak_detected", "a_later_one"],
        "verified": [None, True, False],
        "guarantee": [
            None,
            dataclasses.replace(EXACT, rests_on="trainer"),
            dataclasses.replace(FULL.guarantee, rests_on="trainer"),
        ],
        "request": [request | {"remaining_copies": copies} for copies in (0, many)],
        "counts": [FULL.counts, FULL.counts | {"references": 0}],
        "checks": [FULL.checks, [control]],
    }
    same = {"provenance": known, "method": WIDE, "status": "target_not_reached"}
    same |= {"people": People("subject", many, many, many, many, 0.0125, 0.9, [])}
    same |= {"epsilon": dataclasses.replace(FULL.epsilon, lower_bound=3), "signal_left": Share(0.9, 0.6, 1.2, "", "")}
    for values in itertools.product(*options.values()):
        yield (fields := dict(zip(options, values, strict=True))), record(**fields, **same)


def test_no_record_says_more_than_its_evidence_or_needs_statistics():
    for fields, found in every_record():
        bad = fields["verified"] is False or fields["verdict"] in ("leak", "over_forgotten")
        assert (found.answer == "no") == bad
        assert (found.answer == "yes") == (not bad and fields["verified"] is True)
        assert (found.answer == "no_trace_found") == (
            fields["verified"] is None and fields["verdict"] == "no_leak_detected"
        )
        assert found.guaranteed.startswith("Confirmed" if fields["verified"] else "Nothing")
        top = " ".join([found.headline, *found.explanation])
        assert ("exact copies" in top) == bool(fields["request"]["remaining_copies"])
        assert ("own training code" in top) == (found.answer == "yes" and fields["guarantee"] is not None)
        assert not JARGON.search(words(found))


@pytest.mark.parametrize(
    ("low", "high", "text"),
    [
        (-0.2, 0.301, "at most 31%"),
        (0.129, 0.4, "between 12% and 40%"),
        (-1, 1.5, "anything up to all"),
        (1.1, 2, "all"),
    ],
)
def test_the_share_that_is_left_is_rounded_outwards(low, high, text):
    assert f"estimate that {text} of that trace is left" in words(
        record(signal_left=Share((low + high) / 2, low, high, "", ""))
    )


def test_a_request_that_only_adds_rows_erased_nothing():
    request = FULL.request | {"deleted_rows": 0, "classes": [], "added_rows": 2}
    found = record(verdict="no_leak_detected", verified=True, request=request)
    assert (found.answer, found.asked) == ("nothing_to_erase", "Add 2 rows.")


def test_what_is_not_known_is_not_made_up():
    losses = np.random.default_rng(0).exponential(size=(2, 2, 5))
    found = ju.audit.evaluate_scores(*map(tuple, losses)).record
    assert (found.request_id, found.requested_at, found.carried_out_at) == (None, None, None)
    assert (found.answer, found.models) == ("cannot_tell", {"before": None, "after": None})
    assert found.done.startswith("Not recorded")
    assert "could not be looked for" in words(found)


@pytest.mark.parametrize(
    "options",
    [
        *({"requested_at": time} for time in ("14/03/2026", "2026-03-14T09:30", 5, "0001-01-01T00:00+05:00")),
        {"request_id": "a\nb"},
    ],
)
def test_a_doubtful_time_or_id_is_refused_before_any_work(options):
    with pytest.raises(ju.InputError, match=r"requested_at must|request id is"):
        ju.audit.evaluate(None, None, None, None, holdout=None, **options)


def test_an_audits_record_has_its_facts_and_names_nobody_unless_asked(table, tmp_path):
    people, labels = [f"Person-{row // 2}" for row in range(200)], np.char.add("Label-", table.y)
    data = ju.Dataset(table.x, labels, ids=[f"Row-{row}" for row in range(200)], subjects=people)
    holdout = ju.Dataset(table.x[:40] + 1, labels[:40])
    model, start = ju.linear.fit(data), datetime.now(UTC).replace(microsecond=0)

    def audited(request, **options):
        result = ju.unlearn(model, data, request)
        return result, ju.audit.evaluate(model, result, data, request, holdout=holdout, **options)

    person = ju.Request.subjects(["Person-7"])
    result, report = audited(person, request_id=MARKUP, requested_at="2026-03-14T00:30+01:00")
    found = report.record
    assert found.question == "Was the person erased from the model?"
    assert found.asked == "Erase 2 rows of training data: all those of 1 person."
    assert (found.request_id, found.requested_at) == (MARKUP, "2026-03-13T23:30:00Z")
    times = [start, *map(datetime.fromisoformat, (found.carried_out_at, found.checked_at)), datetime.now(UTC)]
    assert times == sorted(times)
    ju.save(result.model, tmp_path / "after")
    assert found.models["after"] == ju.audit.model_hash(ju.load(tmp_path / "after")) != found.models["before"]
    assert (found.models["before"], found.versions["jax"]) == (ju.audit.model_hash(model), jax.__version__)

    # The twin, and the page with the sheet first, have all that the sheet alone has.
    for name, each in {"sheet.html": found, "sheet.json": found, "page.html": report}.items():
        each.save(tmp_path / name)
    twin = json.loads((tmp_path / "sheet.json").read_text())
    assert twin == report.to_dict()["record"]
    for name in ("sheet.html", "page.html"):
        text = Page((tmp_path / name).read_text(encoding="utf-8")).text.split("Forget rows")[0]
        text = text.replace(" at ", "T").replace(" UTC", "Z")
        assert all(
            fact.replace(" at ", "T") in text
            for fact in jax.tree.leaves(twin | {"format_version": None, "answer": None})
        )
        assert "Person-" not in text

    mixed = ju.Request.combine([person, ju.Request.classes(["Label-a"]), ju.Request.rows(["Row-3"])])
    assert not re.search("Person-|Label-|Row-", words(audited(mixed)[1].record))
    named = audited(mixed, name_rows=True, requested_at=date(2026, 3, 14))[1].record
    assert named.asked.endswith("with all those of 1 person and 1 category. It names “Person-7”, “Label-a”, “Row-3”.")
    assert (named.question, named.requested_at) == ("Was the data erased from the model?", "2026-03-14")


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("labels", [["Ann Lee", "Bo Ray", "Cy Dee", MARKUP], [7700123, 7700456, 7700789, 7700999]])
def test_a_class_may_be_a_person_so_nothing_written_has_its_label_unless_asked(table, labels, tmp_path):
    y = np.array(labels)[np.unique(table.y, return_inverse=True)[1]]
    data, holdout, request = ju.Dataset(table.x, y), ju.Dataset(table.x + 1, y), ju.Request.classes(labels[:1])
    model = ju.linear.fit(data)
    references = ju.audit.references(lambda data, seed: ju.linear.fit(data), data, request, count=2)

    def written(**options):
        report = ju.audit.evaluate(model, model, data, request, holdout=holdout, references=references, **options)
        for suffix in ("html", "json"):
            report.save(tmp_path / f"one.{suffix}")
            ju.audit.save_comparison({"idle": report}, tmp_path / f"all.{suffix}")
        texts = [repr(report), report._repr_html_(), *(path.read_text("utf-8") for path in tmp_path.iterdir())]
        return report, [{label for label in labels[:3] if re.search(rf"(?<![\d.]){label}", text)} for text in texts]

    report, found = written()
    assert found == [set()] * 6
    place = f"#{model.labels.index(labels[0])}"
    assert f"class {place} is predicted" in " ".join(report.findings)
    assert report.to_dict()["request"]["classes"] == [report.stand_ins[labels[0]]] == [place]
    assert report.to_dict()["class_accuracy"][place]["unlearned"] == report.class_accuracy[labels[0]].unlearned
    assert all(labels[0] in each for each in written(name_rows=True)[1])


def test_a_models_hash_is_that_of_its_shapes_and_values():
    def hashed(values, dtype=np.float32):
        return ju.audit.model_hash(ju.Model.from_fn(lambda params, x: x, {"w": jnp.array(values, dtype)}))

    expected = hashlib.sha256(b"[](1, 2)" + struct.pack("<2d", 0.5, -2)).hexdigest()
    assert hashed([[0.5, -2]]) == hashed([[0.5, -2]], jnp.bfloat16) == expected
    assert expected not in (hashed([[0.5], [-2]]), hashed([[np.nextafter(np.float32(0.5), 1), -2]]))


@pytest.mark.parametrize("family", ["network", "sisa", "federated", "head", "lm"])
def test_a_models_hash_survives_a_save(family, tmp_path):
    data, recipe = ju.Dataset(*images(40)), ju.Recipe(plain_mlp, optax.sgd(0.1), epochs=1, batch_size=20)
    save, load, given = ju.save, ju.load, {"recipe": recipe}
    if family == "network":
        model, like = (ju.Model.from_nnx(Cnn(jax.random.key(seed))) for seed in (0, 1))
        given = {"like": like}
    elif family == "sisa":
        model = ju.sisa.fit(recipe, data, shards=2, slices=1)
    elif family == "federated":
        model = first_global_model(recipe, seed=1)
    elif family == "head":
        given = {"encoder": lambda x: np.tanh(x.reshape(len(x), -1)[:, :6])}
        model = ju.pretrained.fit(given["encoder"], data)
    else:
        model, save, load, given = ju.lm.load(write_model(tmp_path, ["global"], 8)), ju.lm.save, ju.lm.load, {}
    save(model, tmp_path / "saved")
    assert ju.audit.model_hash(load(tmp_path / "saved", **given)) == ju.audit.model_hash(model)
    other = model.replace(params=jax.tree.map(lambda leaf: np.asarray(leaf) + 1, model.params))
    assert ju.audit.model_hash(other) != ju.audit.model_hash(model)


def longest(records):
    """Longer than any of them: it has the longest of each part."""
    parts = [field.name for field in dataclasses.fields(records[0])]
    return ju.audit.Record(
        **{name: max((getattr(each, name) for each in records), key=lambda part: len(str(part))) for name in parts}
    )


@pytest.fixture(scope="module")
def store_records(tmp_path_factory):
    sample = Path(__file__).parents[1] / "store" / "format_1" / "logistic"
    store = ju.store.Store(shutil.copytree(sample, tmp_path_factory.mktemp("old") / "store"))
    store.correct({"loan": ["020"], "age": [30]}, request_id=WIDE)
    store.forget(ids=["021"])
    found = [store.record(number, requested_at="2026-03-14T09:30Z") for number in range(4)]
    # As with the longest names and columns.
    return [*found, dataclasses.replace(found[2], asked=found[1].asked + " “" + "W" * 41 * 4)]


@pytest.mark.parametrize("paper", [(8.27, 11.69), (8.5, 11)], ids=["A4", "Letter"])
def test_in_a_browser_the_longest_sheet_prints_on_one_page(browser, visit, store_records, tmp_path, paper):
    def pages():
        pdf = browser.execute_cdp_cmd("Page.printToPDF", {"paperWidth": paper[0], "paperHeight": paper[1]})
        return len(re.findall(rb"/Type\s*/Page\b", base64.b64decode(pdf["data"])))

    records = [found for _, found in every_record()]
    for found in (longest(records), longest(store_records)):
        found.save(tmp_path / "sheet.html")
        visit("sheet.html")
        assert pages() == 1

    # In a report, the specialists' part starts on the second page, however short or long the sheet is.
    for found in (longest(records), min(records, key=lambda each: len(words(each)))):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ju.audit.Report, "record", found)
            dataclasses.replace(FULL, attacks={}).save(tmp_path / "page.html")
        visit("page.html")
        browser.execute_script("document.querySelectorAll('.sheet + header ~ *').forEach(each => each.remove())")
        assert pages() == 2


def test_in_a_browser_users_text_stays_text(browser, visit, tmp_path):
    known = Provenance(request_id=MARKUP + PICTURE, names=["<b>Zoë</b>", "a\u202eb"])
    record(provenance=known, method="<img src=/x>").save(tmp_path / "sheet.html")
    assert visit("sheet.html") == ["/sheet.html"]
    text = browser.execute_script("return document.body.innerText")
    assert all(each in text for each in (MARKUP + PICTURE, "“<b>Zoë</b>”, “a\\u202eb”", "“<img src=/x>”"))
    assert browser.execute_script("return document.querySelectorAll('script, img, b').length") == 0
    assert (browser.title, browser.get_log("browser")) == ("Erasure record", [])
