import base64
import dataclasses
import io
import json
import os
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import matplotlib.image
import numpy as np
import pytest

import jaxunlearn as ju
from jaxunlearn.audit.reporting import charts, wording
from jaxunlearn.audit.reporting.figures import (
    Attack,
    Check,
    Comeback,
    Epsilon,
    Estimate,
    Exposed,
    Figure,
    Histogram,
    People,
    Person,
    Picture,
    Separation,
    Share,
)
from jaxunlearn.audit.reporting.report import Report, save_comparison

MARKUP = "<script>document.title='ran'</script>"
PICTURE = '"><img src="/beacon"> $\\frac$ Zoë 猫'


def separation(auc):
    rates = {0.001: None, 0.01: Estimate(0.125, 0.1, 0.15), 0.1: Estimate(0.4, 0.3, 0.5)}
    return Separation(Estimate(auc, auc - 0.03, auc + 0.04), rates, [(0, 0), (0.01, 0.1), (1, 1)])


def attack(auc):
    return Attack(separation(auc), separation(0.9), separation(0.51))


# Every field is filled, and no two figures are alike, so that a value in the wrong cell shows.
FULL = Report(
    verdict="leak",
    summary="The model still knows the rows.",
    findings=[f"The class {MARKUP} is still predicted."],
    covers="Two attacks.",
    advice=["Retrain."],
    notes=["A note."],
    request={"deleted_rows": 40, "changed_rows": 0, "classes": [MARKUP], "columns": [], "remaining_copies": 0},
    counts={"forget": 40, "holdout": 300, "retain": 1200, "references": 4, "shadows": 0},
    method="Scrub",
    status="unchecked",
    guarantee=ju.Guarantee("certified", epsilon=0.5, delta=0.01, budget_left=2),
    unlearn_seconds=0.25,
    retrain_seconds=10.0,
    checks=[Check("loss", "the loss attack", "rows", Figure(0.61, 0.62, 0.63, 0.064), "leak", 0.004, False, False)],
    utility={"forget_accuracy": Figure(0.91, 0.92, 0.83, 0.014)},
    class_accuracy={MARKUP: Figure(0.71, 0.72, 0.0, 0.0), 3: Figure(None, 0.74, 0.75, None)},
    attacks={"loss": attack(0.7), "lira_offline": attack(0.2)},
    loss_attack_accuracy=Figure(0.55, 0.56, 0.57, 0.018),
    exposed=[Exposed(PICTURE, 4.2, 0.005, 0.001, None)],
    signal_left=Share(0.47, 0.36, 0.58, "loss", "the loss attack"),
    people=People("subject", 1, 2, 3, 4, 0.011, 0.87, [Person(MARKUP, 3, "still_exposed", 0.002, 0.96, 0.77)]),
    each_row=People("row", 5, 6, 7, 22, 0.012, 0.65, []),
    epsilon=Epsilon(0.26, 1.75, 0.5, 0.01, 0.95, 3.25),
    relearning={"rows": Comeback("the fit", 30, Figure(0.11, 0.12, 0.13), Figure(0.14, 0.15, 0.16))},
    distances={"kl_forget": Figure(0.31, 0.32, 0.033, 0.004)},
    internals={"relearn_steps": Figure(3, 0, 45, 2.5)},
    forgetting={"quality": 0.21, "score": 0.19, "ceiling": 0.43, "models": 4},
    histogram=Histogram([0.01, 0.1, 1, 10], True, {"unlearned": {"forget": [30, 10, 0], "holdout": [100, 100, 100]}}),
    pictures=[Picture(MARKUP, "unlearned", 0.8, [[[0], [100], [255]], [[1], [2], [3]]])],
    not_computed={"u_lira": "it needs shadow models"},
)


class Page(HTMLParser):
    """A page's tags, its text, and the cells of each table row."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.parts, self.rows = [], [], []
        self.feed(source)
        self.text = " ".join("".join(self.parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.parts.append(" ")
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.start = len(self.parts)

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(" ".join("".join(self.parts[self.start :]).split()))

    def handle_data(self, data):
        self.parts.append(data)


@pytest.fixture
def page(tmp_path):
    def page(report):
        report.save(tmp_path / "r.html")
        return Page((tmp_path / "r.html").read_text(encoding="utf-8"))

    return page


def decoded(uri):
    return base64.b64decode(uri.partition(",")[2])


def test_each_figure_is_under_its_model_and_the_verdict_comes_first(page):
    shown = page(FULL)
    for row in (
        ["Figure", "Unlearned", "Original", "References"],
        ["Accuracy on forget rows", "91.0%", "92.0%", "83.0% ± 1.4%"],
        ["The loss attack", "Leak", "0.610", "0.620", "0.630 ± 0.064", "0.004", "not detected"],
        ["original", "0.900", "0.870 to 0.940", "too few rows", "12.5%", "10.0% to 15.0%", "40.0%", "30.0% to 50.0%"],
        [PICTURE, "4.20", "0.50%", "0.00100", "not computed"],
        [
            "Tested",
            "Still exposed",
            "No longer exposed",
            "Never exposed",
            "Undecided",
            "False-alarm rate",
            "Mean power",
        ],
        ["Subjects", "1", "2", "3", "4", "1.1%", "87%"],
        ["Rows", "5", "6", "7", "22", "1.2%", "65%"],
        [MARKUP, "still exposed", "3", "0.002", "96%", "77%"],
        ["The fit, before", "0.110", "0.120", "0.130"],
        ["The fit, after 30 steps", "0.140", "0.150", "0.160"],
        ["KL divergence on forget rows", "0.310", "0.320", "0.0330 ± 0.0040"],
        [f"{MARKUP} forgotten", "71.0%", "72.0%", "0.0% ± 0.0%"],
        ["3", "not computed", "74.0%", "75.0%"],
        ["Steps to relearn the classes", "3", "0", "45 ± 2.5"],
    ):
        assert row in shown.rows
    order = [FULL.summary, FULL.findings[0], FULL.covers, "Retrain.", "Speed-up 40.0×", "epsilon 0.5"]
    order += ["signal 47% Interval 36% to 58%", "ε is at least 0.260 The original’s is at least 1.75", "Ceiling 0.430"]
    places = [shown.text.index(part) for part in (*order, "U-LiRA It needs shadow models")]
    assert places == sorted(places)


def test_the_terminal_account_is_ascii_with_the_attack_furthest_from_chance():
    lira = Check("lira_offline", "offline LiRA", "rows", Figure(0.2, 0.9, 0.48, 0.03), None)
    report = dataclasses.replace(FULL, findings=["Zoë\x1b[2J\nVerdict: none"], checks=[*FULL.checks, lira])
    text = str(report)
    assert text == repr(report)
    assert re.fullmatch(r"[ -~\n]+", text)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[:2] == ["Verdict: leak. The model still knows the rows.", r"- Zo\xeb\x1b[2J\nVerdict: none"]
    # The references' mean, as in the findings, and not the first one's 0.51.
    assert "AUC of the strongest attack (Offline LiRA) 0.200 0.900 0.480" in lines
    words = " ".join(lines)
    assert "Signal left: 47% of the original's (36% to 58%)" in words
    assert "Subjects: 1 still exposed, 2 no longer exposed, 3 never exposed, 4 undecided." in words
    assert "at least 0.26 for the method and 1.75 for the original" in words
    assert "goes from 0.110 to 0.140; the references' from 0.130 to 0.160" in words
    assert "- U-LiRA: it needs shadow models" in lines


def test_a_comparison_has_a_row_and_a_section_for_each_method(tmp_path):
    bare = dataclasses.replace(FULL, verdict="a_later_one", attacks={}, utility={}, unlearn_seconds=None, status=None)
    bare = dataclasses.replace(bare, guarantee=ju.Guarantee("exact", tolerance=0), verified=True, signal_left=None)
    reports = {"first": FULL, MARKUP: bare}
    save_comparison(reports, tmp_path / "c.html", note="On <b>made-up</b> data.")
    shown = Page((tmp_path / "c.html").read_text(encoding="utf-8"))
    assert [" | ".join(row) for row in shown.rows[1:3]] == [
        "first | Leak | certified, claimed status: unchecked | 47% 36% to 58% | 250.0 ms | 40.0× | 91.0% ref. 83.0% | "
        "0.200 Offline LiRA",
        f"{MARKUP} | A later one | exact, verified | not computed | not timed | not timed | not computed | "
        "not computed",
    ]
    assert (shown.text.count(FULL.summary), "On <b>made-up</b> data." in shown.text) == (2, True)
    links = {each["href"][1:] for tag, each in shown.tags if tag == "a"}
    assert links == {each["id"] for _, each in shown.tags if "id" in each}
    save_comparison(reports, tmp_path / "c.json")
    assert json.loads((tmp_path / "c.json").read_text())["reports"][MARKUP] == bare.to_dict()


@pytest.mark.parametrize("reports", [{}, [FULL], {"a": None}, {1: FULL}])
def test_a_comparison_needs_named_reports(tmp_path, reports):
    with pytest.raises(ju.InputError, match="reports must"):
        save_comparison(reports, tmp_path / "c.html")


def test_of_many_classes_the_page_keeps_the_forgotten_and_the_furthest(page):
    classes = {f"c{label}": Figure(0.5, 0.1, 0.5 + label % 500 / 1000) for label in range(1000)}
    pictures = [dataclasses.replace(FULL.pictures[0], label=label) for label in classes]
    request = FULL.request | {"classes": ["c0"]}
    shown = page(dataclasses.replace(FULL, class_accuracy=classes, pictures=pictures, request=request))
    labels = [row[0] for row in shown.rows if re.match(r"c\d", row[0])]
    assert (labels[:3], len(labels)) == (["c0 forgotten", "c499", "c999"], 20)
    assert ("20 of 1,000 classes" in shown.text, "first 6 of 1000" in shown.text) == (True, True)


def test_the_charts_draw_the_reports_values_whatever_the_users_style():
    uri = charts.roc(attack(0.7))
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        assert charts.roc(attack(0.7)) == uri
    svg = ElementTree.fromstring(decoded(uri))
    assert [each.text for each in svg.findall(".//{*}text")][:3] == ["1%", "10%", "100%"]

    def points(colour):
        (path,) = (each for each in svg.findall(".//{*}path") if f"stroke: {colour}" in each.get("style", ""))
        return np.array(re.findall(r"[\d.]+", path.get("d")), float).reshape(-1, 2)

    # Along the diagonal, from 1% to 100%, the point (1%, 10%) is at the left edge and half way up.
    (start, end), corner = points("#cfd4db"), points("#1f5fa8")[1]
    np.testing.assert_allclose((corner - start) / (end - start), [0, 0.5], atol=1e-3)
    pixels = matplotlib.image.imread(io.BytesIO(decoded(charts.picture(FULL.pictures[0]))))
    np.testing.assert_array_equal(np.round(255 * pixels[..., 1]), [[0, 100, 255], [1, 2, 3]])


@pytest.mark.parametrize(("value", "text"), [(99.97, "100"), (12345.6, "12,346"), (-3e-9, "-3.0e-09"), (-0.0, "0")])
def test_numbers_of_any_size_are_short(value, text):
    assert wording.number(value) == text


@pytest.mark.parametrize(
    ("name", "message"),
    [("r.pdf", '".html" or ".json"'), ("missing/r.html", "folder that exists"), ("folder.json", "Is a directory")],
)
def test_a_bad_path_is_refused_and_nothing_is_left(tmp_path, name, message):
    (tmp_path / "folder.json").mkdir()
    with pytest.raises(ju.InputError, match=message):
        FULL.save(tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["folder.json"]


@pytest.mark.parametrize("name", ["r.html", "r.json"])
def test_a_save_replaces_only_a_report_or_an_empty_file(tmp_path, name):
    path, saves = (
        tmp_path / name,
        (FULL.save, FULL.record.save, lambda path: save_comparison({"a": FULL}, path, note="A\nnote")),
    )
    for mine in ("<html>mine</html>", '{"format_version": 1, "library": "jaxunlearn"}'):
        path.write_text(mine)
        for save in saves:
            with pytest.raises(ju.InputError, match="not a jaxunlearn report"):
                save(path)
        assert path.read_text() == mine
    path.write_text("")
    for save in (*saves, *saves):
        earlier = path.read_bytes()
        save(path)
        assert path.read_bytes() != earlier


def test_a_save_replaces_the_file_whole_or_not_at_all(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "r.JSON"
    dataclasses.replace(FULL, exposed=[]).save(path)
    earlier = path.read_text()
    path.chmod(0o600)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(ju.InputError, match="No space left"):
            FULL.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (earlier, [path])
    FULL.save(str(path))
    assert json.loads(path.read_text())["exposed"][0]["id"] == PICTURE
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("name", "images"), [("one.html", 4), ("both.html", 8)])
def test_in_a_browser_a_page_asks_for_nothing_shows_every_picture_and_fits_a_phone(
    browser, visit, tmp_path, name, images
):
    FULL.save(tmp_path / "one.html")
    save_comparison({MARKUP: FULL, "x" * 200: FULL}, tmp_path / "both.html")
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    assert visit(name) == [f"/{name}"]
    run = browser.execute_script
    run("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert run("return [...document.images].map(each => each.naturalWidth > 0 && each.width > 50)") == [True] * images
    text = run("return document.body.innerText")
    assert (f"{MARKUP} forgotten" in text, PICTURE in text, run("return document.scripts.length")) == (True, True, 0)
    assert run("return document.documentElement.scrollWidth") <= 360
    # The style sheet got past the policy, and nothing else had to be stopped by it.
    assert run("return getComputedStyle(document.querySelector('.verdict')).borderLeftWidth") == "4px"
    assert browser.get_log("browser") == []
    fetch = "fetch('/one.html').then(() => 'loaded', () => 'refused').then(arguments[0])"
    assert browser.execute_async_script(fetch) == "refused"


def test_in_a_notebook_the_report_shows_and_leaves_the_host_alone(browser, visit, tmp_path):
    (tmp_path / "host.html").write_text(f"<meta charset=utf-8><h1>Host</h1>{FULL._repr_html_()}", encoding="utf-8")
    visit("host.html")
    weight = "return getComputedStyle(document.querySelector('h1')).fontWeight"
    assert browser.execute_script(weight) == "700"
    browser.switch_to.frame(0)
    assert browser.execute_script(weight) == "600"
    assert PICTURE in browser.execute_script("return document.body.innerText")
