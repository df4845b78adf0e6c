import pytest

from benchmarks import document, federated_tables, lm_recovery_tables, markdown, plots, readme

RESULTS = document.read()


def point(value, unlearn, retrain):
    def timing(low, high):
        return {"first": 9.0, "median": (low + high) / 2, "spread": [low, high], "samples": [low, high]}

    sides = {"unlearn": timing(*unlearn), "retrain": timing(*retrain)}
    return {"value": value, **sides, "speed_up": sum(retrain) / sum(unlearn), "status": "ok", "quality": {}}


def test_the_page_is_what_the_results_give():
    assert document.PAGE.read_text(encoding="utf-8") == document.page(RESULTS), "run python -m benchmarks.document"


def test_the_headlines_are_what_the_results_give():
    page = readme.PAGE.read_text(encoding="utf-8")
    assert page == readme.page(RESULTS), "run python -m benchmarks.document"
    slower = RESULTS["pretrained_heads"] | {"request": {"median": 1.234}, "speed_up": 2.5}
    assert "| 1.23 s, which is 2.5× faster" in readme.page(RESULTS | {"pretrained_heads": slower})


def test_only_long_prose_is_wrapped_and_a_figure_keeps_its_unit():
    start, kept = "word " * 23, f"| {'cell ' * 30}|\n\n```sh\n{'code ' * 30}\n```\nShort\nlines.\n\n"
    assert markdown.wrapped(f"{kept}- {start}12 ms\n- b\n") == f"{kept}- {start[:-1]}\n  12 ms\n- b\n"


def test_the_recovery_tables_are_what_the_result_gives():
    page, result = lm_recovery_tables.PAGE.read_text(encoding="utf-8"), RESULTS["lm_recovery"]
    assert page == lm_recovery_tables.page(result), "run python -m benchmarks.document"
    assert page != lm_recovery_tables.page(result | {"chance": {}})


def test_the_federated_tables_are_what_the_results_give():
    page = federated_tables.PAGE.read_text(encoding="utf-8")
    assert page == federated_tables.page(RESULTS), "run python -m benchmarks.document"
    assert page != federated_tables.page(RESULTS | {"federated_cifar10": RESULTS["federated_fashion"]})


@pytest.mark.parametrize("name", ["scaling.png", "kernels.png"])
def test_the_page_shows_the_plots_that_exist(name):
    assert (f"({name})" in document.page(RESULTS)) == (document.PAGE.parent / name).exists()


def test_a_missing_result_is_said_not_to_have_run():
    line = "Not run: `python -m benchmarks.sisa_fashion --data FOLDER`."
    assert line not in document.page(RESULTS)
    assert line in document.page({name: result for name, result in RESULTS.items() if name != "sisa_fashion"})


def test_the_page_follows_a_result_and_its_hardware():
    old = RESULTS["audit_forgetting"]
    new = old | {"seconds": 0.0123, "run": {"command": "python -m benchmarks.audit_forgetting --rows 7"}}
    new["hardware"] = old["hardware"] | {"backend": "gpu", "devices": ["A card"]}
    page = document.page({"audit_forgetting": new})
    for text in ("takes 12.3 ms", "--rows 7`", "1 × A card", "Nothing has been run on a TPU"):
        assert text in page
    assert "Nothing has been run on a GPU" not in page


def test_the_plot_marks_where_retraining_wins():
    points = [point(1, (1, 2), (5, 6)), point(10, (5, 7), (5, 6)), point(100, (8, 9), (5, 6))]
    results = {
        "scaling_rows": {"setting": "", "points": points},
        "scaling_shards": {"setting": "", "points": points[:1]},
    }
    assert plots.crossing(results["scaling_rows"]) == "Retraining wins at 10 (spreads overlap), 100"
    rows, features, *_, shards, _ = plots.scaling(results).axes
    (marks,) = (line for line in rows.lines if line.get_label() == "retraining wins")
    assert list(marks.get_xdata()) == [10, 100]
    assert (features.get_title(), shards.get_title()) == ("Not run", "Retraining never wins in this range")
