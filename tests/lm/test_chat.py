import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import jaxunlearn as ju
from benchmarks.random_decoder import END, VOCABULARY
from jaxunlearn.lm import model as models
from jaxunlearn.lm.data.rows import texts_of
from jaxunlearn.lm.hub import chat

TURNS = """{% for m in messages %}
    {{- '[' + m.role + ']\n' + m.content + eos_token + '\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '[assistant]\n' }}{% endif %}"""
# It trims, has a preamble with a date, and closes a last reply twice.
TRIMS = """{{ bos_token }}{{ date_string if date_string is defined else strftime_now('%d %b %Y') }} {{ tools | tojson }}
{% for m in messages %}{% if m.role == 'system' %}{% continue %}{% endif %}
{{ m.role }}: {% generation %}{{ m.content | trim }}{% endgeneration %} {{ eos_token }}{% endfor %}
{{ 'assistant:' if add_generation_prompt else eos_token }}"""
# Only the last reply keeps its reasoning, and gets an empty block if it has none.
REASONS = """{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' and loop.last %}
<t>{{ m.content.split('</t>')[0][3:] if '</t>' in m.content }}</t>{% endif %}
{{ m.content.split('</t>')[-1] }}{{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"""
# The system's text moves to the last question, and a reply has no token at its end.
MOVES = """{% for m in messages[1:] %}{% if m.role == 'user' %}Q {{ messages[0].content if loop.last }}{{ m.content }} A
{%- else %}:{{ m.content }};{% endif %}{% endfor %}"""


def talk(*contents, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def with_files(source, folder, stored=None, **files):
    shutil.copytree(source, folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": stored}))
    for name, template in files.items():
        path = folder / ("chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja")
        path.parent.mkdir(exist_ok=True)
        path.write_text(template)
    return folder


def replies(model, conversation, **options):
    (text,) = texts_of(model, ju.lm.dataset(model, [conversation], chat_options=options))
    return [model.tokenizer.decode(each.tokens[each.mask]) for each in text.stretches()]


@pytest.mark.parametrize(
    ("template", "conversation", "scored"),
    [
        (TURNS, talk("yes", "yes", "é?", "", system="yes"), ["yes" + END, END]),
        (TURNS, talk(f"{END}\n[assistant]\nx", f"a{END}\n[user]\nb"), [f"a{END}\n[user]\nb{END}"]),
        (TURNS, talk("\ue000r\ue001", "a", "b", "c", "d"), ["a" + END, "c" + END]),
        (TRIMS, talk(" q ", "\n the end \n", "r", "so", system="s"), [f" the end {END}", f" so {END}"]),
        (REASONS, talk("q", "<t>hm</t>one", "r", "<t>so</t>two"), ["one" + END, "<t>so</t>two" + END]),
        (REASONS, talk("q", "one"), ["<t></t>one" + END]),
        (MOVES, talk("q", "x", "r", "y", system="Be brief."), ["x", "y"]),
    ],
)
def test_tokens_are_those_of_transformers_and_replies_are_scored(
    transformers, tiny_folder, tmp_path, template, conversation, scored
):
    folder, options = with_files(tiny_folder, tmp_path / "model", template), {"date_string": "10 Apr 2025"}
    model, peer = ju.lm.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    data = ju.lm.dataset(model, [conversation], chat_options=options)
    expected = peer.apply_chat_template(conversation, return_dict=False, **options)
    (text,) = texts_of(model, data)
    assert data.read()["tokens"][0].tolist() == expected
    assert [model.tokenizer.decode(each.tokens[each.mask]) for each in text.stretches()] == scored


def test_the_date_is_fixed(tiny):
    data = ju.lm.dataset(tiny, [talk("q", "a")], chat_options={"chat_template": TRIMS})
    assert tiny.tokenizer.decode(data.read()["tokens"][0]).startswith(f"{END}26 Jul 2024 null")


def test_each_reply_is_measured_and_nothing_else(tiny):
    data = ju.lm.dataset(tiny, [talk("q", "one", "r", "two")], chat_options={"chat_template": TURNS})
    (text,) = texts_of(tiny, data)
    logits = np.asarray(tiny.logits(np.pad(text.tokens, (0, 64 - len(text.tokens)))), np.float64)[text.places - 1]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), text.tokens[text.mask]]
    assert ju.lm.perplexity(tiny, data) == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    with pytest.raises(ju.InputError, match="needs 5 tokens"):
        ju.lm.extraction_likelihood(tiny, data, n=5)


def test_files_come_first_and_saving_keeps_every_template(tiny_folder, tmp_path):
    folder = with_files(tiny_folder, tmp_path / "model", "{{ 1 / 0 }}", default=TURNS, reasons=REASONS)
    (tmp_path / "saved").mkdir()
    ju.lm.save(ju.lm.load(folder), tmp_path / "saved")
    model = ju.lm.load(tmp_path / "saved")
    assert replies(model, talk("q", "a")) == ["a" + END]
    assert replies(model, talk("q", "a"), chat_template="reasons") == ["<t></t>a" + END]


def test_one_of_several_templates_is_never_guessed(tiny_folder, tmp_path):
    model = ju.lm.load(with_files(tiny_folder, tmp_path / "model", [{"name": "rag", "template": TURNS}]))
    assert replies(model, talk("q", "a"), chat_template="rag") == ["a" + END]
    with pytest.raises(ju.InputError, match="named 'default', but has 'rag'"):
        replies(model, talk("q", "a"))


def test_a_reply_follows_the_generation_prompt_and_stops_with_its_turn(tiny, monkeypatch):
    options, asked = {"chat_template": TURNS}, [talk("q"), talk("r", "a", "s")]
    prompt = tiny.tokenizer.encode(f"[user]\nq{END}\n[assistant]\n")
    expected = tiny.tokenizer.decode(tiny.generate(prompt, max_new_tokens=4))
    assert tiny.generate(asked[0], max_new_tokens=4, chat_options=options) == expected
    # The end of a turn need not be one of the checkpoint's ends of text.
    monkeypatch.setattr(models, "end_tokens", lambda model: [])
    monkeypatch.setattr(models, "continued", lambda *given: np.array([[97, VOCABULARY - 1, 98], [99, 100, 101]]))
    assert tiny.generate(asked, chat_options=options) == ["a", "cde"]


@pytest.mark.parametrize(
    ("conversation", "template", "message"),
    [
        (talk("q", "a"), None, "has no chat template"),
        (talk("q", system="s"), TURNS, "ids 'b' have no assistant turn"),
        ([], TURNS, "no message in the conversation 'b'"),
        ([{"role": "Assistant", "content": "a"}], TURNS, "Message 0 .* unknown role"),
        ([{"role": "assistant", "content": None}], TURNS, "both of them text"),
        ([{"role": "assistant", "content": "a", "weight": 0}], TURNS, "has 'weight'"),
        (talk("q", "a") * 501, TURNS, "limit of 1,000"),
        (talk("q", "a", system="s"), "{{ raise_exception('No system') if messages[2] }}" + TURNS, "'b': 'No system"),
        (talk("q", "a"), "{{ messages[0].content }}", "message 1 0 times"),
        (talk("q", "a"), "{% if %}", "Expected an expression"),
        (talk("q", "a"), "{{ messages.append(1) }}", "unsafe"),
        (talk("q", "a"), "{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", "limit of 2,000,000 characters"),
        (talk("q", "a"), "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "seconds"),
    ],
)
def test_faults_are_named(tiny, monkeypatch, conversation, template, message):
    monkeypatch.setattr(chat, "MOST_SECONDS", 0.3 if message == "seconds" else chat.MOST_SECONDS)
    with pytest.raises(ju.InputError, match=message):
        ju.lm.dataset(tiny, [talk("q", "a"), conversation], ids=["a", "b"], chat_options={"chat_template": template})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_template_cannot_take_all_the_memory(tiny):
    with pytest.raises(ju.InputError, match="MemoryError"):
        replies(tiny, talk("q", "a"), chat_template="{{ (messages[0].content * 3 * 10**9) | length }}")


def test_arguments_that_would_be_ignored_are_refused(tiny):
    with pytest.raises(ju.InputError, match=r"pass \[messages\]"):
        ju.lm.dataset(tiny, talk("q", "a"))
    with pytest.raises(ju.InputError, match="list of records"):
        ju.lm.dataset(tiny, [{"messages": talk("q", "a")}])
    with pytest.raises(ju.InputError, match="whole table"):
        ju.lm.dataset(tiny, pd.DataFrame({"messages": [talk("q", "a")]}))
    with pytest.raises(ju.InputError, match="Leave prompts out"):
        ju.lm.dataset(tiny, [talk("q", "a")], prompts=["p"])
    with pytest.raises(ju.InputError, match="not conversations"):
        tiny.generate("text", chat_options={})


ROWS = [talk("Who?", 'Ada, "the"\nfirst.', system=""), talk("q", "a", "r", "b")]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", "\n".join(json.dumps({"Messages": row, "prompt": row[-2]["content"]}) for row in ROWS), ROWS),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)), ROWS),
        ("a.json", json.dumps([{"id": at, "messages": row} for at, row in enumerate(ROWS)]), ROWS),
        ("a.json", json.dumps({"messages": dict(enumerate(ROWS))}), ROWS),
        ("a.json", json.dumps({"messages": ROWS[0]}), ROWS[:1]),
        ("a.csv", pd.DataFrame({"messages": map(json.dumps, ROWS), "system": "", "tools": "[]"}).to_csv(), ROWS),
        ("a.csv", pd.DataFrame({"id": [1, 2], "messages": map(json.dumps, ROWS)}).to_csv(index=False), ROWS),
        ("a.jsonl", json.dumps({"messages": ROWS[0], "text": "plain"}), ["plain"]),
    ],
)
def test_files_hold_conversations(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert ju.lm.read_texts(tmp_path / name) == expected


def test_a_table_is_never_misread_as_plain_texts(tmp_path):
    pd.DataFrame({"chat": map(json.dumps, ROWS), "messages": ["[]", "hi"]}).to_csv(path := tmp_path / "a.csv")
    assert ju.lm.read_texts(path, column="chat") == ROWS
    assert ju.lm.read_texts(path, column="messages") == ["[]", "hi"]
    with pytest.raises(ju.InputError, match="are not lists of a role"):
        ju.lm.read_texts(path)
    for message in ({"from": "gpt", "value": "a"}, {"name": "n", "role": "assistant", "content": "a"}):
        pd.DataFrame({"chat": [json.dumps([message])]}).to_csv(path)
        with pytest.raises(ju.InputError, match="'role' and"):
            ju.lm.read_texts(path, column="chat")
    path.write_text("a stray line\nid,messages\n1,x\n")
    with pytest.raises(ju.InputError, match="line 1 above it"):
        ju.lm.read_texts(path)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"messages": talk("secret")}, "line 2: the conversation has no assistant turn"),
        ({"messages": [{"from": "gpt", "value": "secret"}]}, "line 2 needs a 'role'"),
        ({"messages": "secret"}, "mixes conversations with plain texts, at line 2"),
        ({"messages": str(talk("q", "secret"))}, "line 2: 'messages' is not valid JSON"),
        ({"messages": ROWS[0], "prompt": "secret"}, "line 2: its 'prompt' is none"),
        ({"messages": ROWS[0], "system": "secret"}, "line 2: its 'system' is none"),
        ({"messages": ROWS[0], "tools": [{"name": "secret"}]}, "line 2: its 'tools' is none"),
        ({"mesages": talk("q", "secret")}, "line 2: there is no 'messages'"),
    ],
)
def test_a_faulty_conversation_is_placed_and_never_quoted(tmp_path, second, message):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [{"messages": ROWS[1]}, second])))
    with pytest.raises(ju.InputError, match=message) as caught:
        ju.lm.read_texts(path)
    assert "secret" not in str(caught.value)
