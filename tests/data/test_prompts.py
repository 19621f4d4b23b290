import json
from collections import Counter

import pytest

from foredraft.data import records
from foredraft.data.prompts import BUILT_IN, Prompt, read_prompts, sample_prompts
from foredraft.errors import ForedraftError

FIRST, SECOND = "Why is the café's sky blue, really?", 'Print "hi"; then stop.'
ROWS = [{"id": 1, "prompt": FIRST}, {"id": 2, "prompt": SECOND}]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUOTED = '"Print ""hi""; then stop."'
CSV = f'id,prompt\n1,"{FIRST}"\n2,{QUOTED}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.jsonl"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"{FIRST}\n\n  {SECOND}  "),
        ("a.jsonl", JSON_LINES),
        ("a.txt", JSON_LINES),
        ("a.jsonl", JSON_LINES.replace("\n", "\n\n\ufeff")),
        ("a.jsonl", f"{json.dumps(FIRST)}\n{json.dumps(SECOND)}"),
        ("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps([FIRST, SECOND])),
        ("a.json", json.dumps({"version": 1, "meta": {}, "data": ROWS})),
        ("a.json", json.dumps({"prompts": [FIRST, SECOND]})),
        ("a.json", json.dumps({"question": [FIRST, SECOND], "answer": ["x", "y"]})),
        ("a.json", json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": FIRST, "1": SECOND}})),
        ("a.csv", CSV),
        ("a.txt", CSV),
        ("a.json", CSV),
        ("a.csv", f"sep=;\nID; Prompt \n1;{FIRST}\n;\n\n2;{QUOTED};;\n"),
        ("a.csv", f"Prompt\nExported on Monday, by Ana\n\n{CSV}"),
        ("a.tsv", f"QUESTION\tanswer\n{FIRST}\tx\n{SECOND}\n"),
        ("a.csv", f"prompt\n{FIRST}\n{QUOTED}\n"),
        ("a.csv", f'id,prompt\n1,"{FIRST}"\nid,prompt\n2,{QUOTED}\n'),
    ],
)
def test_formats_are_told_from_the_content(read, name, content):
    assert read(content, name) == [Prompt((FIRST,)), Prompt((SECOND,))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(CSV.replace("\n", newline).encode(encoding), "a.csv") == [Prompt((FIRST,)), Prompt((SECOND,))]


@pytest.mark.parametrize(
    "line", ["[INST] Hello [/INST]", "{name} is a placeholder", "Define these words: prompt, text, token", "a\u2028b"]
)
def test_text_that_resembles_another_format_stays_text(read, line):
    assert read(f"{line}\ntext\n", "a.txt") == [Prompt((line,)), Prompt(("text",))]


def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[number % 2], text), strict=True)) for number, text in enumerate(texts)]


SHARE_GPT = {"keys": ("from", "value"), "roles": ("human", "gpt")}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question_id": 8, "category": "math", "turns": ["a", "b"]}, Prompt(("a", "b"), category="math")),
        ({"conversations": said("a", "x", "b", **SHARE_GPT)}, Prompt(("a", "b"))),
        ({"messages": said("a", "x", "b", "y")}, Prompt(("a", "b"))),
        ({"messages": said("a", "x", "b")}, Prompt(("b",), history=tuple(said("a", "x")))),
        ({"messages": [{"role": "system", "content": "s"}, *said("a")]}, Prompt(("a",), system="s")),
        ({"body": {"messages": said([{"type": "text", "text": "a"}])}}, Prompt(("a",))),
        (said("a"), Prompt(("a",))),
        ({"Prompt": "  a\n", "System": "s", "question": "b"}, Prompt(("  a\n",), system="s")),
        ({"instruction": "a", "context": "b"}, Prompt(("a\n\nb",))),
        ({"instruction": "a", "input": "", "text": "### a"}, Prompt(("a",))),
        ({"instruction": "a", "instances": [{"input": "b", "output": "c"}]}, Prompt(("a\n\nb",))),
        ({"text": "a", "code": "b"}, Prompt(("a",))),
        ({"input": "a"}, Prompt(("a",))),
    ],
)
def test_layouts(read, record, expected):
    assert read(record) == [expected]


def test_a_table_may_hold_lists_and_line_breaks(read):
    prompts = read('category,turns\nx,"[\'a\', ""b\'s""]"\ny,"c\r\nd"\n', "a.csv")
    assert prompts == [Prompt(("a", "b's"), category="x"), Prompt(("c\nd",), category="y")]


def test_conversations_without_a_user_are_left_out_with_a_notice(read, caplog):
    assert read([{"conversations": []}, {"conversations": said("a", **SHARE_GPT)}]) == [Prompt(("a",))]
    assert "entry 1" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no prompts"),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("a.jsonl", JSON_LINES + '\n{"prompt": "cut', "line 4: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"\n' + JSON_LINES, "starts on line 1"),
        ("a.jsonl", JSON_LINES + '{"prompt": " ", "input": "b"}', "line 3: the prompt is empty"),
        ("a.jsonl", JSON_LINES + '{"title": "a"}', "line 3: no prompt among .*title"),
        ("a.jsonl", JSON_LINES + '{"prompt": [1, 2]}', "line 3: 1 is not text"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: .*surrogate"),
        ("a.json", '[{"question": "a", "instruction": "b"}]', "entry 1: either 'instruction' or 'question'"),
        ("a.json", '{"train": ["a"], "test": ["b"]}', "could be in 'train' or 'test'"),
        ("a.json", '{"messages": [{"role": "tool", "content": "a"}]}', "role 'tool'"),
        ("a.json", '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "is not text"),
        pytest.param("a.json", "[" * 100_000, "too deep", id="nested"),
        ("a.csv", "one,two\na,b\n", "line 1: no column is named"),
        ("a.txt", "one\ttwo\na\tb\n", "line 1: no column is named"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", 'Title\nid,prompt\n1,"a\nb"\n2,c, d\n', "line 5: 3 cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b\n', "line 2: broken quoting"),
        ("a.txt", b"caf\xe9 \x81\n", "save it as UTF-8"),
        ("a.jsonl", f"```json\n{JSON_LINES}```\n", "line 1: not valid JSON"),
        ("a.jsonl", '{"prompt": NaN}', "line 1: the prompt is empty"),
        pytest.param("a.csv", "prompt," + ",".join(map(str, range(16_000))), "limit of 4096", id="wide"),
        pytest.param("a.jsonl", '{"prompt": {"text": ' + "[" * 600 + "]" * 600 + "}}", "too deep", id="nested text"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
        ("a.txt", b"abc\0", "not a text file"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(read, name, content, message):
    with pytest.raises(ForedraftError, match=message) as caught:
        read(content, name)
    assert "\n" not in str(caught.value)


def test_a_missing_or_huge_file_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(ForedraftError, match="No such file"):
        read_prompts(tmp_path / "absent")
    monkeypatch.setattr("foredraft.data.text.MAX_BYTES", 10)
    with pytest.raises(ForedraftError, match="over the limit"):
        read(JSON_LINES)


def test_a_conversation_grows_by_a_reply_and_a_turn():
    prompt = Prompt(("c", "e"), system="s", history=tuple(said("a", "b")))
    assert prompt.opening() == [{"role": "system", "content": "s"}, *said("a", "b", "c")]
    assert prompt.conversation(["d"])[1:] == said("a", "b", "c", "d", "e")


def test_a_sample_is_seeded_and_spread_over_the_categories():
    prompts = [Prompt((str(number),), category="abc"[min(number // 2, 2)]) for number in range(50)]
    sample = sample_prompts(prompts, 7, seed=1)
    assert Counter(prompt.category for prompt in sample) == {"a": 2, "b": 2, "c": 3}
    assert sample == sample_prompts(prompts, 7, seed=1) != sample_prompts(prompts, 7, seed=2)
    assert set(sample_prompts(prompts, 99, seed=1)) == set(prompts)


def test_the_built_in_prompts_are_mixed():
    prompts = read_prompts(BUILT_IN)
    assert len(set(prompts)) == 16
    assert {prompt.category for prompt in prompts} == {"chat", "code", "maths", "summary", "translation", "retrieval"}
    assert any(len(prompt.turns) > 1 for prompt in prompts)


@pytest.mark.parametrize("place", range(6))
def test_a_line_of_a_text_file_is_not_taken_for_a_header(read, place):
    lines = ["Why?", "Name red, green and blue", "Go on", "Sort 3, 1, 2", "What now?"]
    lines.insert(place, "input, output, state")
    assert [prompt.turns[0] for prompt in read("\n".join(lines), "a.txt")] == lines


@pytest.mark.parametrize("indent", [None, 1])
def test_records_are_whole_across_the_chunks_of_a_long_file(read, monkeypatch, indent):
    monkeypatch.setattr(records, "CHUNK_BYTES", 40)
    texts = [f"é{'x' * length}" for length in range(60)]
    content = "\n".join(json.dumps({"prompt": text}, indent=indent) for text in texts)
    assert [prompt.turns[0] for prompt in read(content)] == texts
