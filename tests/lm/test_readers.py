import csv
import json

import pytest

import jaxunlearn as ju
from jaxunlearn import lm
from jaxunlearn.lm.data import passages
from jaxunlearn.lm.data.passages import Passage, read_passages
from jaxunlearn.tables import records

TEXTS = ["Zoë, of Leeds", 'She said "no".\nThen left.']


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"Zoë, of Leeds"\n2,"She said ""no"".\nThen left."\n'),
        ("a.CSV", '\ufeffExport\r\n\r\nTEXT;n;\r\nZoë, of Leeds;1;\r\n;;\r\n"She said ""no"".\r\nThen left.";2;\r\n'),
        ("a.csv", ', Text\n0, "Zoë, of Leeds"\n, Text\n1, "She said ""no"".\nThen left."'),
        ("a.csv", 'text\nZoë, of Leeds\n\n"She said ""no"".\nThen left."\n'),
        ("a.tsv", 'n\ttext\n1\tZoë, of Leeds\n2\t"She said ""no"".\nThen left."\n'),
        ("a.jsonl", "\n\n".join(json.dumps({"Text": text}) for text in TEXTS)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]})),
        ("a.json", json.dumps({"text": dict(enumerate(TEXTS)), "n": {"1": 5, "0": 4}})),
        ("a.json", json.dumps({"text": TEXTS})),
        ("a.txt", '\nZoë, of Leeds\r\n \r\n\r\nShe said "no".\r\nThen left.\r\n'),
    ],
)
def test_every_format_gives_the_same_texts(file, name, content):
    assert lm.read_texts(file(name, content)) == TEXTS


def test_prose_that_has_a_comma_in_each_line_is_one_text(file):
    texts = ["Dear Ann\nthanks, Bo", "It was\nworth 1,000", "\n" + "and so,\nno,"]
    rows = "".join(f'{at},"{text}"\n' for at, text in enumerate(texts))
    assert lm.read_texts(file("a.csv", f"id,text\n{rows}")) == texts


def test_a_workbook_and_parquet_hold_texts_too(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"id": [7, 8], "text": [" Zoë", TEXTS[1]], "n": [[1], [2]]})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx")
    for name, first in (("a.parquet", 1), ("a.xlsx", 2)):
        expected = [Passage(f"row {first}", " Zoë", "", "7"), Passage(f"row {first + 1}", TEXTS[1], "", "8")]
        assert read_passages(tmp_path / name) == expected


@pytest.mark.parametrize(("name", "content"), [("a.txt", "Zoë"), ("a.csv", "text\nZoë"), ("a.json", '["Zoë"]')])
def test_an_encoding_is_taken_as_it_is_given(file, name, content):
    assert lm.read_texts(file(name, content.encode("utf-16")), encoding="utf-16") == ["Zoë"]


def test_a_plain_file_is_split_as_asked(file):
    path = file("a.txt", "one\n two\u2028more\n\nthree\n")
    assert read_passages(path) == [Passage("line 1", "one\n two\u2028more"), Passage("line 4", "three")]
    assert lm.read_texts(path, split="lines") == ["one", " two\u2028more", "three"]
    assert lm.read_texts(path, split="file") == ["one\n two\u2028more\n\nthree"]


def test_cells_are_kept_as_they_are_written(file):
    long, limit = "x" * 200_000, csv.field_size_limit()
    path = file("a.csv", f'ID,Prompt,body\n007,"Who\nis it?", NA\n8,,{long}\n')
    assert read_passages(path, column="Body") == [
        Passage("line 2", " NA", "Who\nis it?", "007"),
        Passage("line 4", long, "", "8"),
    ]
    assert read_passages(path, column="id")[0].id == ""
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"secret\nsecret"\n2, \n3,secret\n4,\n', "empty text at line 4, line 6"),
        ("a.csv", 'text\nsecret\n""\nsecret\n', "empty text at line 3"),
        ("a.csv", "id,text\n1,secret, secret\n", "line 2 has 3 fields"),
        ("a.csv", "text,id\nsecret\n", "line 2 has 1 of the 2"),
        ("a.csv", 'text\nsecret\n"secret\nsecret\n', "line 3 has a quote"),
        ("a.csv", "secret,secret\nsecret,secret\n", "no header with 'text'"),
        ("a.csv", "texts\nsecret\n", "Did you mean 'texts'"),
        ("a.csv", "text,text\nsecret,secret\n", "are repeated"),
        ("a.csv", "text,Text\nsecret,secret\n", "2 columns are named"),
        ("a.csv", "text\n", "holds no texts"),
        ("a.csv", "secret one\nsecret two\ntext\nsecret three\n", "lines 1, 2 above it may be data"),
        ("a.csv", "The secret\n\ntext\nsecret\n", "line 1 above it may be data"),
        ("a.csv", "1,secret\n\nid,text\n2,secret\n", "line 1 above"),
        ("a.csv", "The secret is 4.\n\nid,text\n2,secret\n", "line 1 above"),
        ("a.csv", "A secret\nid,text\n2,secret\n", "line 1 above"),
        ("a.csv", 'id,text\n1,"secret\n2, secret\n3,secret 5"\n4,secret\n', "line 2 and one in line 4"),
        ("a.csv", "id,text\n1,secret\n2,#REF!\n", "line 3: 'text' holds a spreadsheet's error"),
        ("a.json", '{"text": "secret", "rows": [{"text": "secret"}]}', "more than one level"),
        ("a.json", '{"rows": ["secret"], "more": {"text": "secret"}}', "more than one level"),
        pytest.param("a.jsonl", '{"text": "secret", "a": ' + "[" * 200 + "]" * 200 + "}", "100 levels", id="nested"),
        pytest.param("a.json", "[" + "[]," * 3_000_000 + "0]", "values, over the limit", id="many"),
        ("a.jsonl", '{"text": "secret"}\n\n{"text": null}', "empty text at line 3"),
        ("a.jsonl", '{"text": "secret"}\n{"text": "secret', "line 2, column 10"),
        ("a.jsonl", '{"secret": "secret"}', "line 1: there is no 'text'"),
        ("a.jsonl", '{"text": ["secret"]}', "holds a list"),
        ("a.jsonl", '{"text": "secret", "text": "b"}', "same key twice"),
        ("a.jsonl", '{"text": "secret \\ud83d"}', "half of a character"),
        ("a.json", '["secret", ""]', "empty text at record 2"),
        ("a.json", '{"text": ["secret"], "id": [1, 2]}', "same rows"),
        pytest.param("a.json", "[" * 100_000, "limit of 100 levels", id="deep"),
        ("a.txt", " \n", "holds no texts"),
        ("a.txt", "secret é".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_error_gives_the_place_and_not_the_text(file, name, content, message):
    with pytest.raises(ju.UnlearningError, match=message) as caught:
        lm.read_texts(file(name, content))
    assert "secret" not in str(caught.value)


def test_limits(file, monkeypatch):
    monkeypatch.setattr(records, "MOST_RECORDS", 2)
    monkeypatch.setattr(passages, "MOST_CHARACTERS", 3)
    for name, content, message in [("a.txt", "a\n\nb\n\nc", "more than 2"), ("a.csv", "text\na\nlong", "at line 3")]:
        with pytest.raises(ju.UnlearningError, match=message):
            lm.read_texts(file(name, content))


def test_completions(file):
    path = file("a.csv", 'text,q\n"It was\na dark night ",When?\n"Dear\nSam",Who?\n')
    assert lm.read_completions(path) == [lm.Completion("It was\na dark", " night"), lm.Completion("Dear", "\nSam")]
    assert lm.read_completions(path, prompt="Q: {q} A: ")[1] == lm.Completion("Q: Who? A:", " Dear\nSam")
    with pytest.raises(ju.UnlearningError, match="line 2: 'q' has no words before"):
        lm.read_completions(path, column="q")


@pytest.mark.parametrize(
    ("row", "choices", "answer_as"),
    [
        ({"a": "It's"}, ["red", "it's", "f ( x , e ) "], "text"),
        ({"a": 1, "x": "red", "y": "it's", "z": "f ( x , e )"}, ["{x}", "{y}", "{z}"], "index"),
        ({"a": "1", "c": ["red", "it's", "f ( x , e )"]}, "c", "index"),
        ({"a": 1.0, "c": '["red", "it\'s", "f ( x , e )"]'}, "c", "index"),
        ({"a": "2", "c": "['red' \"it's\"\n 'f ( x , e )']"}, "c", "label"),
        ({"a": "B", "c": {"text": ["red", "it's", "f ( x , e )"]}}, "c.text", "label"),
        ({"a": "B", "c": [{"text": "red"}, {"text": "it's"}, {"text": "f ( x , e )"}]}, "c.text", "label"),
        ({"a": "b", "c": "a ) red , b ) it's , c ) f ( x , e ) "}, "c", "label"),
        ({"a": "b", "c": "['a ) red', \"b ) it's\", 'c ) f ( x , e )']"}, "c", "label"),
    ],
)
def test_choices_and_answers_in_each_form(file, row, choices, answer_as):
    path = file("a.jsonl", json.dumps({"q": "Which {one}?", **row}))
    found = lm.read_choices(path, prompt="{q}\nA:", choices=choices, answer="a", answer_as=answer_as)
    assert found == [lm.Choice("Which {one}?\nA:", (" red", " it's", " f ( x , e )"), 1)]


def test_a_choice_fills_a_blank(file):
    path = file("a.csv", "s,x,y,a\nAl beat Bo as _ was fast.,Al,Bo,1\n")
    found = lm.read_choices(path, prompt="{s}", choices=["{x}", "{y}"], answer="a", answer_as="label", blank="_")
    assert found == [lm.Choice("Al beat Bo as", (" Al was fast.", " Bo was fast."), 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answer_as": "index"}, "line 2: the answer '-1' is not the index"),
        ({"prompt": "q"}, "same for every row"),
        ({"prompt": "{q"}, "not valid"),
        ({"prompt": "{q} {r}"}, "no header with 'r'"),
        ({"choices": "q"}, "not a list"),
        ({"choices": ["-1"]}, "line 2: choices must be a list of 2"),
        ({"blank": "_"}, "0 times"),
    ],
)
def test_bad_questions(file, options, message):
    with pytest.raises(ju.UnlearningError, match=message):
        lm.read_choices(
            file("a.csv", "q,a\nWhy?,-1\n"), **{"prompt": "{q}", "choices": ["x", "y"], "answer": "a", **options}
        )


def test_dialogues(file):
    turns = ["Hi. ", "Hello", "Tea?"]
    for name, content in [("a.json", {"text": {"0": turns}}), ("a.json", [turns]), ("a.jsonl", {"text": turns})]:
        assert lm.read_dialogues(file(name, json.dumps(content))) == [lm.Dialogue(("Hi.", "Hello"), "Tea?")]
    with pytest.raises(ju.UnlearningError, match="record 2: The turns before the reply"):
        lm.read_dialogues(file("a.json", json.dumps([turns, ["Hi."]])))


def test_the_published_sets(data_folder):
    folder = data_folder / "text"
    questions = {"prompt": "{question}", "choices": ["yes", "maybe", "no"], "answer": "final_decision"}
    assert len(lm.read_choices(folder / "pubmed_qa.csv", **questions)) == 500
    assert len(lm.read_completions(folder / "lambada.csv")) == 4992
    assert len(lm.read_dialogues(folder / "wizard_of_wikipedia.json")) == 967
    assert len(lm.read_texts(folder / "wikitext.csv")) == 500
