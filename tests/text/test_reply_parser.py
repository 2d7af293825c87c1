"""Numbers in the names are those of the recurring faults in docs/prompts.md."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.output_text import OutputText
from mlcspec.text.replies.parts import Reasoning, Text
from mlcspec.text.replies.tag_parser import TagParser
from mlcspec.text.replies.thought_budget import ThoughtBudget
from mlcspec.text.tokenizer.detokenizer import TextStream
from mlcspec.text.tools import Call
from support import reply_tokens
from tool_models import FAMILIES, form_of, read, tool, user

seeded = settings(derandomize=True, deadline=None, max_examples=25)
STRING = {"type": "string"}
TOOLS = [tool("time"), tool("write", text=STRING, count={"type": "integer"}, more={})]
CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
BARE = '{"name": "time", "arguments": {}}'
XML_CALL = "<tool_call>\n<function=time>\n</function>\n</tool_call>"
TIME = ("time", {})


@pytest.fixture
def answering(family):
    """A form whose answer starts at once."""
    return lambda name: form_of(family(name), TOOLS, thinking=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_1_the_format_is_found_from_the_template(answering, name):
    reply = {
        "qwen-xml": XML_CALL,
        "granite": '<|tool_call|>[{"name": "time", "arguments": {}}]',
        "llama": '{"name": "time", "parameters": {}}',
        "mistral-list": '[TOOL_CALLS] [{"name": "time", "arguments": {}, "id": "123456789"}]',
        "mistral": "[TOOL_CALLS]time[ARGS]{}",
        "gemma": "<|tool_call>call:time{}<tool_call|>",
    }.get(name, CALL)
    assert read(answering(name), reply) == ("", "", [TIME])


def test_1_a_call_without_its_opener_must_name_an_offered_tool(answering):
    assert read(answering("qwen-xml"), "<function=time>\n</function> Done.") == (
        "",
        " Done.",
        [TIME],
    )
    for name, reply in [
        ("qwen-xml", "<function=other>\n</function>"),
        ("llama", '{"name": "Ann", "parameters": {}}'),
        ("llama", '{"name": "time", "age": 3}'),
        ("qwen3", '{"name": "Ann", "arguments": {}}'),
        ("qwen3", '{"name": "time", "description": "Now.", "parameters": {}}'),
        ("qwen3", '{"name": "time", "arguments": "none"}'),
        ("granite", '[{"arguments": {}, "name": "Ann"}]'),
    ]:
        assert read(answering(name), reply) == ("", reply, [])


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", BARE),
        ("qwen3", '\n{\n  "name": "time",\n  "arguments": {}\n}\n</tool_call>'),
        ("smollm3", f"{BARE}\n"),
        ("granite", '[{"arguments": {}, "name": "time"}]'),
        ("mistral-list", f" [{BARE}]"),
        ("qwen-xml", "<function=time>\n</function>"),
    ],
)
def test_1_a_reply_that_starts_with_a_bare_call(family, name, reply, parallel):
    form = form_of(family(name), TOOLS, parallel=parallel, thinking=False)
    assert read(form, reply) == ("", "", [TIME])
    assert read(form_of(family(name), TOOLS, schema={}, thinking=False), reply) == ("", reply, [])


def test_1_a_bare_call_spoils_no_later_one(answering):
    assert read(answering("qwen3"), f"{BARE}\n{CALL}") == ("", "", [TIME, TIME])
    assert read(answering("qwen3"), f"{BARE[:-1]} no.\n{CALL}") == ("", f"{BARE[:-1]} no.", [TIME])


@pytest.mark.parametrize("name", FAMILIES)
def test_2_any_tokens_give_the_same_events_however_they_are_split(family, name):
    tokenizer = family(name)
    form, call = form_of(tokenizer, TOOLS), tokenizer.chat.calls.write([TIME])
    words = [*tokenizer.added, call, call[:-4], "<think>", "</think>", "\n", " ", "é", "<", "{"]

    @seeded
    @given(st.lists(st.sampled_from(words), max_size=8), st.booleans(), st.data())
    def check(parts, cut, data):
        ids = reply_tokens(tokenizer, "".join(parts))
        at = data.draw(st.integers(0, len(ids)))
        whole, halves = TagParser(form), TagParser(form)
        events = whole.push(ids) + whole.finish(cut)
        assert events == halves.push(ids[:at]) + halves.push(ids[at:]) + halves.finish(cut)
        assert all(json.dumps(vars(event), ensure_ascii=False).encode() for event in events)
        assert Text("") not in events and Reasoning("") not in events

    check()


@pytest.mark.parametrize("name", ["qwen3", "untokenized"])
def test_2_text_and_calls_come_as_soon_as_they_are_certain(family, name):
    tokenizer = family(name)
    parser = TagParser(form_of(tokenizer, TOOLS))
    steps = ["<think>\na", "\n</think>\n\nb", " <tool_call>{", CALL[13:]]
    assert [parser.push(reply_tokens(tokenizer, step)) for step in steps] == [
        [Reasoning("a")],
        [Text("b")],
        [],
        [Call("time", "{}")],
    ]
    assert parser.reasoning_tokens == len(reply_tokens(tokenizer, "<think>\na\n</think>"))


@pytest.mark.parametrize("name", FAMILIES)
def test_3_a_call_cut_anywhere_is_neither_repaired_nor_leaked(answering, name):
    form = answering(name)
    start = "" if name == "llama" else "Well. "
    reply = reply_tokens(form.tokenizer, form.calls.write([("write", {"text": "a}", "count": 12})]))
    # Until then it may be ordinary text.
    certain = len({"llama": '{"name": "write"', "untokenized": "<tool_call>"}.get(name, "1"))
    closes_a_list = name in ("granite", "mistral-list")  # by then the call itself is whole
    for end in range(certain, len(reply) - closes_a_list):
        ids = reply_tokens(form.tokenizer, start) + reply[:end]
        assert read(form, ids, cut=True) == ("", start.strip(), [])


def test_3_whole_calls_before_a_cut_one_are_kept(answering):
    for name in ("qwen3", "granite", "mistral"):
        form = answering(name)
        ids = reply_tokens(form.tokenizer, form.calls.write([TIME, TIME]))
        assert read(form, ids[:-6], cut=True) == ("", "", [TIME])


def test_3_a_malformed_call_stays_text_and_spoils_no_other(answering):
    broken = '<tool_call>{"name": "time", "arguments": {,}}</tool_call>'
    assert read(answering("qwen3"), f"{broken}\n{CALL}") == ("", broken, [TIME])
    for body in ('{"name": "time", "arguments": [1]}', '{"name": "time", "arguments": {"a": NaN}}'):
        assert read(answering("qwen3"), f"<tool_call>{body}</tool_call>")[2] == []
    assert read(answering("qwen3"), "<tool_call>" + "[" * 3000)[2] == []


def test_6_a_call_sketched_in_a_thought_is_no_call(family):
    form = form_of(family("qwen-xml"), TOOLS)
    assert read(form, f"{XML_CALL}</think>No.") == (XML_CALL, "No.", [])
    assert read(form, f"{XML_CALL} or not") == (f"{XML_CALL} or not", "", [])
    assert read(form, f"Hm\n{XML_CALL}", cut=True) == (f"Hm\n{XML_CALL}", "", [])


def test_6_a_call_that_ends_an_unclosed_thought_counts(family):
    form = form_of(family("qwen-xml"), TOOLS)
    reply = f"{XML_CALL} no.\n{XML_CALL}\n{XML_CALL}\n"
    assert read(form, reply) == (f"{XML_CALL} no.", "", [TIME, TIME])


def test_6_only_the_start_of_a_reply_opens_a_thought(family, bytewise):
    assert read(form_of(family("qwen3")), "Say <think>a</think>")[:2] == (
        "",
        "Say <think>a</think>",
    )
    assert read(form_of(family("qwen3")), "\n<think>a")[:2] == ("a", "")
    assert read(form_of(bytewise), "<think>a</think>")[:2] == ("", "<think>a</think>")


def test_6_the_state_of_reasoning_comes_from_the_prompt(family):
    def starts_in_thought(name, messages, **options):
        tokenizer = family(name)
        form = ReplyForm(tokenizer, tokenizer.encode_chat(messages, **options))
        return read(form, "a") == ("a", "", [])

    assert starts_in_thought("qwen-xml", [user("</think>")])
    assert not starts_in_thought("qwen-xml", [user("Hi")], variables={"enable_thinking": False})
    for name in ("qwen3", "untokenized"):
        assert not starts_in_thought(name, [user("<think>")])
        begun = [user("Hi"), {"role": "assistant", "content": "<think>So"}]
        assert starts_in_thought(name, begun, continue_final_message=True)


@pytest.mark.parametrize(("name", "begun"), [("granite", "<think>abc"), ("qwen-xml", "abc")])
def test_a_budget_closes_a_thought_however_it_was_opened(family, name, begun):
    form = form_of(family(name), thinking=True)
    reply, (wanted,) = reply_tokens(form.tokenizer, begun), reply_tokens(form.tokenizer, "x")
    budget = ThoughtBudget(form, len(reply))
    for _ in range(12):
        logits = np.float32(np.arange(form.tokenizer.vocab_size) == wanted)
        reply.append(int(budget([*form.prompt_ids, *reply], logits).argmax()))
    reasoning, text, _ = read(form, reply)
    assert (reasoning, set(text)) == ("abc", {"x"})


def test_granites_answer_loses_its_tags(family):
    form = form_of(family("granite"), thinking=True)
    assert read(form, "<think>a</think> <response>b <r></response>") == ("a", "b <r>", [])
    assert read(form, "<think>a</think>b") == ("a", "b", [])
    assert read(form, "<response>b</response>")[1] == "<response>b</response>"


def plainly(form, text):
    """In tokens of one character, so with no marker."""
    return [token for character in text for token in reply_tokens(form.tokenizer, character)]


@pytest.mark.parametrize("name", ["qwen3", "qwen-xml", "granite", "mistral", "gemma"])
def test_7_a_call_in_plain_tokens_counts_unless_it_is_quoted(answering, name):
    form = answering(name)
    call, other = form.calls.write([TIME]), form.calls.write([("other", {})])
    assert read(form, plainly(form, form.calls.write([TIME, TIME]))) == ("", "", [TIME, TIME])
    for before in ("\n", "Again.\n", "Again. ", "```\na\n```\n"):
        assert read(form, plainly(form, f"{before}{call}\n")) == ("", before.strip(), [TIME])
    if not form.calls.bare_anywhere:  # there the tags make no difference
        quoted = ["Write {}", "`{}`", "```\n{}\n```", "```\n{}", "{} is how.", "So:\n    {}"]
        for text in (other, *(each.format(call) for each in quoted)):
            assert read(form, plainly(form, text)) == ("", text, [])


def test_7_a_quoted_call_holds_up_no_later_text(answering):
    form = answering("qwen3")
    parts = TagParser(form).push(plainly(form, f"{CALL}\nSo"))
    assert "".join(part.text for part in parts) == f"{CALL}\nSo"


def test_7_text_around_calls_stays(answering):
    prose = 'Use <tool_call> tags, or {"name": "time", "arguments": {}}.'
    assert read(answering("qwen3"), f"{prose}\n{CALL} Done. ") == ("", f"{prose}\n Done.", [TIME])
    assert read(answering("qwen3"), f" {prose}\n") == ("", f" {prose}\n", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_7_and_8_values_arrive_as_they_were_written(answering, name):
    form = answering(name)
    marks = [mark for mark in (*form.tokenizer.added, "</tool_call>") if mark != '<|"|>']
    texts = st.lists(st.sampled_from([*marks, *' \n\t"\\}{é3', "</function>", "true"])).map("".join)

    @seeded
    @given(texts.filter(lambda text: "\n</function>" not in text), st.integers(-(10**30), 10**30))
    def check(text, count):
        call = ("write", {"text": text, "count": count, "more": [None, {"a": -1.5}]})
        assert read(form, form.calls.write([call])) == ("", "", [call])

    check()


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("", "{}"),
        (', "arguments": null', "{}"),
        (', "arguments": "{\\"a\\": 1}"', '{"a": 1}'),
        (', "arguments": {"a":0.12345678901234567890123}', '{"a": 0.12345678901234567890123}'),
        (', "arguments": {"a": "raw\nline \\ud83d"}', '{"a": "raw\\nline \ufffd"}'),
    ],
)
def test_8_arguments_are_always_a_json_object(answering, written, arguments):
    form = answering("qwen3")
    ids = reply_tokens(form.tokenizer, f'<tool_call>{{"name": "time"{written}}}</tool_call>')
    assert TagParser(form).push(ids) == [Call("time", arguments)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        (STRING, "3", "3"),
        ({"type": "number"}, "3", 3),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/properties/other"}]}, '"3"', '"3"'),
        ({"$ref": "#/properties/value"}, "3", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "object"}, "{'deep': True, 1: 'é\\x21'}", {"deep": True, "1": "é!"}),
        (STRING, "['a', 'b']", "['a', 'b']"),
        ({"enum": ["None", "1", None, 2]}, "None", "None"),
        ({"type": "string", "nullable": True}, "null", None),
    ],
)
def test_8_bare_values_take_their_types_from_the_schema(family, schema, written, value):
    form = form_of(family("qwen-xml"), [tool("f", value=schema, other=STRING)], thinking=False)
    reply = f"<function=f>\n<parameter=value>\n{written}\n</parameter>\n</function>"
    [(_, arguments)] = read(form, reply)[2]
    assert json.dumps(arguments) == json.dumps({"value": value})


def test_without_tools_or_under_none_nothing_is_a_call(family):
    for form in (form_of(family("qwen3")), form_of(family("qwen3"), TOOLS, "none")):
        assert read(form, CALL) == ("", CALL, [])


@pytest.mark.parametrize("skip", [True, False])
@seeded
@given(
    parts=st.lists(st.sampled_from(["a", "b", " ", "é", "<s>", "<|tool_call|>x y", "\n"])),
    stop=st.lists(st.sampled_from(["ab", "é ", "<s>", "x y", "bbb"]), max_size=2),
)
def test_plain_text_is_the_engines_text(family, skip, parts, stop):
    form = form_of(family("granite"), TOOLS)
    ids = reply_tokens(form.tokenizer, "".join(parts))
    stream = TextStream(form.tokenizer, (), stop, False, skip)
    parser, engines = TagParser(form, stop, skip), OutputText(TagParser(form, stop, skip))
    text = "".join(map(stream.push, ids)) + stream.finish()
    shown = "".join(event.text for event in parser.push(ids) + parser.finish(False))
    assert (shown, parser.stop_string) == (text, stream.stop_string)
    assert "".join(map(engines.push, ids)) + engines.finish() == text


def test_stop_strings_and_calls(answering):
    form = answering("qwen3")
    assert read(form, f"{CALL}{CALL}", stop=["</tool_call>"]) == ("", "", [TIME])
    assert read(form, f"Now {CALL}", stop=["arguments"]) == ("", "Now", [TIME])
    assert read(form, f"Now {CALL}", stop=["w <tool_call>!"]) == ("", "Now", [TIME])
    assert read(form, f"\n{CALL}\n{CALL}Done.\nMore", stop=["\n"])[2] == [TIME, TIME]


@pytest.mark.parametrize("name", ["qwen3", "qwen-xml", "untokenized"])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(("stop", "answer"), [("\n\n", "Four."), ("Question:", "Four.\n\n")])
def test_stop_strings_apply_to_the_answer_alone(family, name, tools, stop, answer):
    form = form_of(family(name), tools, thinking=True)
    thought = "Question: two\n\nand two."
    start = f"{'' if form.starts_in_thought else '<think>'}{thought}\n</think>\n\n"
    ids = reply_tokens(form.tokenizer, f"{start}Four.\n\nQuestion: more")
    assert read(form, ids, stop=[stop]) == (thought, answer, [])
    engines = OutputText(TagParser(form, [stop]))
    assert "".join(map(engines.push, ids)) + engines.finish() == start + answer


def test_6_a_second_thought_is_reasoning_too(family):
    gemma = family("gemma")
    form = ReplyForm(gemma, gemma.encode("<|channel>thought\n<channel|>"))
    thought = "<|channel>thought\nA greeting.<channel|>"
    for reply in (f"{thought}Hello.", f"Hel{thought}lo.", f"<channel|>{thought}Hello."):
        assert read(form, reply) == ("A greeting.", "Hello.", [])
    for thinking in (True, False):
        form = form_of(family("qwen3"), thinking=thinking)
        reply = "<think>\n\n</think>\n\n<think>\na\n</think><think>b</think>\n\nc"
        assert read(form, reply) == ("a\nb", "c", [])


def test_3_a_cut_call_is_reported(answering):
    form = answering("qwen3")
    parser = TagParser(form)
    assert parser.push(reply_tokens(form.tokenizer, CALL[:25])) + parser.finish(cut=True) == []
    assert parser.cut_call == CALL[:25]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gemma", '{"key": "it\'s", "near": {"n": [null, true]}}'),
        ("gemma", '{key:<|"|>it\'s<|"|>,near:{n:[None,True]}}'),
        ("gemma", "{ key : 'it\\'s', 'near': {<|\"|>n<|\"|> : [None, true],},}"),
        ("qwen3", "{'key': \"it's\", 'near': {'n': (None, True)}}"),
    ],
)
def test_8_json_and_python_spell_the_same_values(answering, name, written):
    reply = {
        "gemma": f"<|tool_call>call:write{written}<tool_call|>",
        "qwen3": f"<tool_call>{{'name': 'write', 'arguments': {written}}}</tool_call>",
    }[name]
    arguments = {"key": "it's", "near": {"n": [None, True]}}
    assert read(answering(name), reply) == ("", "", [("write", arguments)])


TYPED = {"properties": {"n": {"type": "integer"}, "paths": {"type": "array"}}}
KINDS = [
    {"properties": {"kind": {"const": "a"}, "n": STRING, "paths": STRING}},
    {"properties": TYPED["properties"] | {"kind": {"const": "b"}}},
]


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [{"properties": {"x": STRING}}, TYPED]},
        {"anyOf": KINDS},
        {"allOf": [{"properties": {"kind": STRING}}, {"$ref": "#/$defs/a~1b"}]},
        {"$ref": "#/$defs/a~1b"},
        {"if": {"properties": {"kind": {"const": "a"}}}, "then": KINDS[0], "else": TYPED},
        {"patternProperties": {"^n$": {"type": "integer"}, "^p": {"type": "array"}, "^k": STRING}},
    ],
)
def test_8_a_bare_value_has_its_type_wherever_that_is_declared(family, parameters):
    function = {"name": "f", "parameters": parameters | {"$defs": {"a/b": TYPED}}}
    form = form_of(family("qwen-xml"), [{"function": function}], thinking=False)
    call = ("f", {"kind": "b", "n": 3, "paths": ["a"]})
    assert read(form, form.calls.write([call])) == ("", "", [call])


def test_a_continued_message_keeps_its_first_space(piecewise):
    prompt, whole = piecewise.encode("the"), piecewise.encode("the dog")
    for continues, text in [(True, " dog"), (False, "dog")]:
        form = ReplyForm(piecewise, prompt, continues=continues)
        assert read(form, whole[len(prompt) :])[1] == text


def test_a_special_token_after_a_call_stays_hidden(answering):
    assert read(answering("llama"), '{"name": "time", "parameters": {}}<s>') == ("", "", [TIME])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_engine_stops_where_the_parts_do_and_loses_no_text(family, name):
    tokenizer = family(name)
    form, call = form_of(tokenizer, TOOLS), tokenizer.chat.calls.write([TIME])
    marks = [form.thought.opener, form.thought.closer] if form.thought else []
    texts = [*form.calls.marks, *marks, call, call[:-4], "\n", " ", "é", "<", "ab", "`"]
    words = [*map(tokenizer.encode, texts), *(plainly(form, text) for text in texts)]

    @seeded
    @given(st.lists(st.sampled_from(words), max_size=8), st.sampled_from(["\n", "b\n", "é ", "<"]))
    def check(parts, stop):
        ids, text = [token for part in parts for token in part], ""
        engines, parser = OutputText(TagParser(form, [stop])), TagParser(form, [stop])
        for token in ids:
            text += engines.push(token)
            parser.push([token])
            assert engines.stopped == (parser.stop_string is not None)
        text, whole = text + engines.finish(), tokenizer.decode(ids)
        assert whole.startswith(text + stop) if engines.stopped else text == whole

    check()
