"""Whatever a request holds as text reaches the model, once and in order."""

import base64
import json
import time

import anthropic
import openai
import pytest

from agent_clients import Chat, Messages, Responses
from mlcspec.api.completions.body import ChatBody
from mlcspec.api.messages.body import MessagesBody
from mlcspec.api.responses.body import ResponsesBody
from mlcspec.errors import RequestError

HELLO = {"role": "user", "content": "Hello"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
ENCODED = base64.b64encode(b"ONE").decode()
PDF = {"type": "base64", "media_type": "application/pdf", "data": "SECRET"}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def result(*parts):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(parts)}


def document(**source):
    return {"type": "document", "source": source}


@pytest.fixture
def prompt_of(server, script):
    """Sends a history through an official client."""

    def send(api, *history):
        talk = api(server, "")
        talk.history = list(history)
        with talk.client:
            talk.ask(max_tokens=1)
        return script.prompts[-1]

    return send


def assert_in_order(prompt, *pieces):
    assert [prompt.count(piece) for piece in pieces] == [1] * len(pieces), prompt
    assert sorted(pieces, key=prompt.index) == list(pieces), prompt
    assert "SECRET" not in prompt


def test_text_parts_have_a_line_end_between_them(prompt_of):
    parts, inputs = [text("12"), text("34")], [text("12", "input_text"), text("34", "input_text")]
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": inputs}
    for api, *history in [
        (Chat, user(*parts)),
        (Chat, HELLO, {"role": "tool", "tool_call_id": "a", "content": parts}),
        (Responses, user(*inputs)),
        (Responses, HELLO, call, output),
        (Messages, user(*parts)),
        (Messages, HELLO, USE, user(result(*parts))),
    ]:
        assert "12\n34" in prompt_of(api, *history)


@pytest.mark.parametrize(
    ("block", "pieces"),
    [
        (
            document(type="text", media_type="text/plain", data="THREE")
            | {"title": "ONE", "context": "TWO"},
            ["ONE", "TWO", "THREE"],
        ),
        (document(type="content", content=[text("ONE"), text("TWO")]), ["ONE\nTWO"]),
        (document(type="content", content="ONE"), ["ONE"]),
        (document(type="base64", media_type="text/plain", data=ENCODED), ["ONE"]),
        (
            {"type": "search_result", "title": "ONE", "source": "TWO", "content": [text("THREE")]},
            ["ONE", "TWO", "THREE"],
        ),
        ({"type": "tool_reference", "tool_name": "ONE"}, ["ONE"]),
        ({"type": "of_the_future", "words": "ONE", "encrypted_content": "SECRET"}, ["ONE"]),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_blocks_of_text_are_read_wherever_they_stand(prompt_of, block, pieces):
    earlier = [user(block), {"role": "assistant", "content": "Yes"}, HELLO]
    for history in ([user(block)], earlier, [HELLO, USE, user(result(block))]):
        assert_in_order(prompt_of(Messages, *history), *pieces)


def test_a_file_of_text_is_read(prompt_of):
    file = {"filename": "a.csv", "file_data": f"data:text/csv;base64,{ENCODED}"}
    assert "a.csv\nONE" in prompt_of(Chat, user({"type": "file", "file": file}))
    assert "a.csv\nONE" in prompt_of(Responses, user({"type": "input_file"} | file))


@pytest.mark.parametrize(
    ("api", "part"),
    [
        (Chat, {"type": "image_url", "image_url": {"url": "SECRET"}}),
        (Chat, {"type": "file", "file": {"file_data": "data:text/plain;base64,/w=="}}),
        (Responses, {"type": "input_file", "file_data": "data:application/pdf;base64,SECRET"}),
        (Messages, document(**PDF)),
        (Messages, document(type="url", url="SECRET")),
    ],
)
def test_other_media_are_refused_in_a_question_and_declared_unseen_later(prompt_of, api, part):
    with pytest.raises(
        (openai.BadRequestError, anthropic.BadRequestError), match=r"only text|no vision"
    ):
        prompt_of(api, user(part))
    later = prompt_of(api, user(part), {"role": "assistant", "content": "Yes"}, HELLO)
    assert_in_order(later, "you cannot see it")


def test_a_refusal_is_part_of_the_history(prompt_of):
    part = {"role": "assistant", "content": [{"type": "refusal", "refusal": "ONE"}]}
    field = {"role": "assistant", "refusal": "TWO"}
    assert_in_order(prompt_of(Chat, HELLO, part, HELLO, field, HELLO), "ONE", "TWO")
    assert_in_order(prompt_of(Responses, HELLO, part, HELLO), "ONE")


def test_messages_keeps_what_anthropics_own_tools_did(prompt_of):
    page = {"type": "web_fetch_result", "content": document(type="text", data="THREE")}
    blocks = [
        {"type": "compaction", "content": "ONE", "encrypted_content": "SECRET"},
        {"type": "redacted_thinking", "data": "SECRET"},
        {"type": "server_tool_use", "id": "a", "name": "web_fetch", "input": {"url": "TWO"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "a", "content": [page, document(**PDF)]},
        {"type": "mcp_tool_use", "id": "b", "name": "FOUR", "server_name": "s", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "b", "content": "FIVE", "is_error": True},
        text("SIX"),
    ]
    prompt = prompt_of(Messages, HELLO, {"role": "assistant", "content": blocks}, HELLO)
    assert_in_order(prompt, "ONE", "TWO", "THREE", "FOUR", "Error: FIVE", "SIX")


def test_responses_keeps_what_openais_own_tools_did(prompt_of):
    items = [
        {"type": "file_search_call", "id": "a", "queries": ["ONE"], "results": [{"text": "TWO"}]},
        {"type": "mcp_call", "id": "b", "name": "THREE", "arguments": "{}", "output": "FOUR"},
        {"type": "image_generation_call", "id": "c", "result": "SECRET"},
        {"type": "clock_call", "id": "d", "call_id": "e"},
        {"type": "clock_call_output", "id": "f", "call_id": "e", "output": "FIVE"},
        {"type": "current_time_reminder", "id": "g", "current_time": "SIX"},
    ]
    prompt = prompt_of(Responses, HELLO, *items, HELLO)
    assert_in_order(prompt, "ONE", "TWO", "THREE", "FOUR", "cannot see", "FIVE", "SIX")


def test_a_system_message_may_last_for_one_turn(prompt_of):
    note = {"role": "system", "content": "ONE", "clear_at": "next_user_message"}
    assert "ONE" in prompt_of(Messages, HELLO, note)
    assert "ONE" not in prompt_of(Messages, HELLO, note, HELLO)


def messages_of(kind, **fields):
    return [turn.message() for turn in kind.parse(fields).conversation().turns]


def test_thinking_parts_keep_their_place(prompt_of):
    parts = [text("a"), text("b"), {"type": "thinking", "thinking": [text("c")]}, text("d")]
    system, _ = messages_of(ChatBody, messages=[{"role": "system", "content": parts}, HELLO])
    assert system["content"] == [text("a\nb"), {"type": "thinking", "thinking": "c"}, text("d")]
    parts = [text("ONE"), {"type": "thinking", "thinking": "TWO"}, text("THREE")]
    prompt = prompt_of(Chat, {"role": "system", "content": parts}, HELLO)
    assert_in_order(prompt, "ONE", "TWO", "THREE")


def test_a_history_is_handed_on_in_the_order_given():
    history = [HELLO, HELLO, USE, user(text("a"), result(text("b")), text("c"))]
    turns = [(m["role"], m["content"]) for m in messages_of(MessagesBody, messages=history)]
    assert turns[:3] == [("user", "Hello"), ("user", "Hello"), ("assistant", "")]
    assert turns[3:] == [("user", "a"), ("tool", "b"), ("user", "c")]


def test_every_api_keeps_the_effort():
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    later = {"role": "system", "output_config": {"effort": "low"}}
    for kind, fields in [
        (ChatBody, {"messages": [HELLO], "reasoning_effort": "low"}),
        (ChatBody, {"messages": [HELLO], "reasoning": {"effort": "low"}}),
        (ChatBody, {"messages": [HELLO], "think": "low"}),
        (ResponsesBody, {"input": "a", "reasoning": {"effort": "low"}}),
        (ResponsesBody, {"input": [update, HELLO], "reasoning": {"effort": "none"}}),
        (MessagesBody, {"messages": [HELLO], "output_config": {"effort": "low"}}),
        (MessagesBody, {"messages": [HELLO, later], "output_config": {"effort": "max"}}),
    ]:
        assert kind.parse(fields).conversation().effort == "low"


def test_many_pieces_of_one_turn_are_not_copied_again_and_again():
    piece = "a" * 10_000
    thoughts = [{"type": "thinking", "thinking": piece}] * 3000
    for kind, fields in [
        (MessagesBody, {"messages": [{"role": "assistant", "content": thoughts}]}),
        (ResponsesBody, {"input": [{"role": "assistant", "content": piece}] * 3000}),
    ]:
        body, began = kind.parse(fields), time.thread_time()
        (turn,) = body.conversation().turns
        assert time.thread_time() - began < 2  # adding one at a time would copy 45 GB
        assert len(turn.content + turn.reasoning_content) == 3000 * 10_001 - 1


def test_a_namespace_is_not_copied_without_bound():
    tools = [{"type": "function", "name": str(number)} for number in range(50)]
    namespace = {"type": "namespace", "name": "db", "description": "ONE", "tools": tools}
    offered = ResponsesBody.parse({"input": "a", "tools": [namespace]}).conversation().tools
    assert json.dumps(offered.definitions).count("ONE") == 1
    with pytest.raises(RequestError, match="name: String should have at most 256"):
        ResponsesBody.parse({"input": "a", "tools": [namespace | {"name": "a" * 100_000}]})
