"""What is particular to each API."""

import json
import pickle
import re
from contextlib import closing

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from agent_clients import Messages, Responses
from mlcspec import MLCEngine
from mlcspec.api.blocks import BlocksFormat
from mlcspec.api.completions.body import ChatBody
from mlcspec.api.fields import MOST_OBJECTS
from mlcspec.api.generation import Generation
from mlcspec.api.messages.format import MessagesFormat
from mlcspec.api.mlc import engine as mlc_engine
from mlcspec.server import generating
from serving import events, examples, held

HELLO = [{"role": "user", "content": "Hello"}]
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "Hello", "echo": True, "logprobs": 0},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages?beta=true": {"messages": HELLO},
}


def post(server, path, status=200, **body):
    reply = server.fetch(path, body)
    assert reply.status == status, reply.text
    return json.loads(reply.text)


def chat(server, messages=HELLO, **fields):
    return post(server, "/v1/chat/completions", messages=messages, **fields)


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_speaks_while_its_prompt_waits(server, engine, script, monkeypatch, path):
    monkeypatch.setattr(generating, "HEARTBEAT_S", 0.02)
    with held(engine):
        connection = server.send(path, BODIES[path] | {"stream": True})
        response, said = connection.getresponse(), []
        assert response.status == 200, response.read()
        while len(said) < 4:
            if (line := response.readline()).startswith(b"data: "):
                said.append(json.loads(line.removeprefix(b"data: ")))
    with closing(connection):
        rest = response.read().decode()
    beat = said[-1]
    if "choices" in beat:
        (choice,) = beat["choices"]
        assert choice.get("delta", {}).get("content", choice.get("text")) == ""
        assert choice.get("delta", {}).get("role") is None
    else:
        assert beat["type"] in ("message_delta", "response.in_progress")
    assert rest.split("\n\n")[-2].startswith(
        ("data: [DONE]", "event: response.completed", "event: message_stop")
    )


def test_litellm_gets_no_message_delta_before_the_end(server, script, monkeypatch):
    monkeypatch.setattr(generating, "HEARTBEAT_S", 0.001)
    script.say(CALL % ("clock", json.dumps({"a": "b" * 300})))
    body = {"messages": HELLO, "tools": [{"name": "clock"}], "stream": True}
    headers = {"x-api-key": server.key, "User-Agent": "litellm/1.115.1"}
    kinds = [e["type"] for e in events(server.fetch("/v1/messages", body, headers=headers).text)]
    assert "ping" in kinds and kinds.index("message_delta") == len(kinds) - 2


def test_a_stream_speaks_while_a_call_is_held_back(server, script, monkeypatch):
    monkeypatch.setattr(generating, "HEARTBEAT_S", 0.01)
    script.say(CALL % ("clock", json.dumps({"a": "b" * 300})))
    body = {"messages": HELLO, "tools": [CLOCK], "stream": True, "speculative": False}
    assert len(events(server.fetch("/v1/chat/completions", body).text)) > 5


@pytest.mark.parametrize("said", ["", "Wait.", "<think>\nHmm."], ids=["none", "text", "thought"])
def test_messages_clients_see_events_that_add_nothing(server, engine, script, monkeypatch, said):
    """Their parsers drop pings. A heartbeat is sent before each step here."""

    def frames(form, step):
        yield form.heartbeat()
        yield from BlocksFormat.frames(form, step)

    script.say(said + "\n</think>" * ("think" in said) + CALL % ("clock", "{}"))
    talk = Messages(server, "Hello", [{"name": "clock"}])
    whole = talk.ask(thinking=True)
    monkeypatch.setattr(MessagesFormat, "frames", frames)
    assert talk.ask(thinking=True, stream=True) == whole and whole.calls
    fields = {"model": "any", "messages": HELLO, "max_tokens": 99, "thinking": {"type": "adaptive"}}
    fields |= {"tools": [{"name": "clock"}], "extra_body": {"speculative": False}}
    assert len(list(talk.client.messages.create(**fields, stream=True))) > whole.output_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("number", ["1e999", "-Infinity", "NaN"])
def test_a_reply_is_json_whatever_it_echoes(server, script, stream, number):
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": {"default": 7}}}}
    body = json.dumps({"input": "a", "tools": [tool], "stream": stream}).replace("7", number)
    reply = server.fetch("/v1/responses", body.encode())
    last = reply.text.rpartition("data: ")[2]
    assert reply.status == 200 and '"default": null' in last
    json.loads(last, parse_constant=pytest.fail)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [path for path in BODIES if path != "/v1/completions"])
def test_the_caller_is_told_of_a_cut_call(server, script, path, stream):
    script.say(CALL % ("clock", '{"zone": "Europe/Copenhagen"}'))
    tool = CLOCK if "chat" in path else {"type": "function", "name": "clock"}
    tools = [{"name": "clock"} if "messages" in path else tool]
    body = BODIES[path] | {"tools": tools, "max_tokens": 50, "stream": stream}
    assert re.search(r'"cut_call": ?"[^}]*clock.*Europe', server.fetch(path, body).text)


def test_a_job_can_be_sent_to_another_process(engine):
    core = engine.core
    body = ChatBody.parse({"messages": HELLO, "tools": [CLOCK], "max_tokens": 8, "n": 2})
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(core, "sampling")  # the script's processor is no plain data
        job = body.job(core)
    here, there = (
        sorted(
            pickle.loads(pickle.dumps(list(Generation(core, each).steps()))), key=lambda s: s.index
        )
        for each in (job, pickle.loads(pickle.dumps(job)))
    )
    assert [step.released for step in here] == [step.released for step in there]
    assert here[0].output.token_ids != here[1].output.token_ids


# Chat Completions and text completions


def test_a_stream_can_say_who_guessed_each_token(server, script):
    script.say("<think>\nPonder.\n</think>\n\nThe answer is é.")
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_tokens": True}}
    choices = [e["choices"][0] for e in events(server.fetch("/v1/chat/completions", body).text)]
    for choice in choices:
        said = (choice["delta"]["reasoning_content"] or "") + choice["delta"]["content"]
        assert "".join(token["text"] for token in choice["tokens"]) == said
    assert {token["guessed_by"] for c in choices for token in c["tokens"]} == {"lookup", None}


def test_a_stream_gives_the_source_of_tokens_that_have_no_text(server, script):
    script.say("<think>\nPonder.\n</think>\n\n你好")
    options = {"include_tokens": True, "include_usage": True}
    body = {"messages": HELLO, "stream": True, "stream_options": options}
    *chunks, last = events(server.fetch("/v1/chat/completions", body).text)
    sources = [source for chunk in chunks for source in chunk["choices"][0]["guessed_by"]]
    assert len(sources) == last["usage"]["completion_tokens"]
    assert sources.count("lookup") == last["usage"]["extra"]["accepted_tokens"] > 0


def test_usage_counts_reasoning_and_the_prediction(server, script):
    text = "abcdefghijklmnopqrstuvwxyz"
    script.say(f"<think>123</think>{text}")
    reply = chat(server, prediction={"type": "content", "content": text.replace("p", "_")})
    details = reply["usage"]["completion_tokens_details"]
    assert (reply["choices"][0]["message"]["content"], details["reasoning_tokens"]) == (text, 5)
    assert details["accepted_prediction_tokens"] > 10 and details["rejected_prediction_tokens"] > 0


@pytest.mark.parametrize("way", [{"continue_final_message": True}, {"prefix": True}])
def test_an_answer_can_be_continued(server, script, way):
    script.say(" upon a time")
    reply = chat(server, [*HELLO, {"role": "assistant", "content": "Once"} | way], **way)
    assert script.prompts[-1].endswith("</think>\n\nOnce")
    assert reply["choices"][0]["message"]["content"] == " upon a time"


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning"])
def test_earlier_reasoning_reaches_the_template(server, script, name):
    chat(server, [*HELLO, {"role": "assistant", name: "Hmm."}], add_generation_prompt=False)
    assert script.prompts[-1].endswith("<think>\nHmm.\n</think>\n\n<|im_end|>\n")
    chat(server, [*HELLO, {"role": "assistant", name: [{"text": "Hmm."}]}, *HELLO])
    assert "Hmm." not in script.prompts[-1]


def test_countless_prompts_are_refused_before_they_are_read(server):
    error = post(server, "/v1/completions", 400, prompt=[[None]] * (MOST_OBJECTS + 1))["error"]
    assert error["param"] == "prompt" and "Split it" in error["message"]


def test_allowed_tools_are_the_only_ones_offered(server, script):
    other = {"type": "function", "function": {"name": "other"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    chat(server, tools=[CLOCK, other], tool_choice=allowed)
    assert "other" in script.prompts[-1] and "clock" not in script.prompts[-1]


@pytest.mark.parametrize(("skips", "text"), [(None, "ab"), (True, "ab"), (False, "a<s>b")])
def test_skip_special_tokens(server, script, skips, text):
    script.say("a<s>b")
    assert chat(server, skip_special_tokens=skips)["choices"][0]["message"]["content"] == text
    reply = post(server, "/v1/completions", prompt="a", skip_special_tokens=skips, logprobs=0)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"][2]) == (text, len(text) - 1)


def test_a_suffix_asks_for_the_middle(server, script):
    script.say("b<|fim_pad|>never")
    (choice,) = post(server, "/v1/completions", prompt="a", suffix="c")["choices"]
    assert script.prompts[-1].endswith("<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>")
    assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
    assert (
        post(server, "/v1/completions", 400, prompt=[1], suffix="c")["error"]["param"] == "suffix"
    )


def test_mlc_engine_takes_tools(engine, script, monkeypatch):
    monkeypatch.setattr(mlc_engine, "Engine", lambda **arguments: engine)
    create = MLCEngine("scripted").chat.completions.create
    script.say("<think>\nAsk.\n</think>\n\n" + CALL % ("clock", "{}"))
    (choice,) = create(messages=HELLO, tools=[CLOCK]).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.message.content) == ("clock", None)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Noon"}
    chunks = list(create(messages=[*HELLO, choice.message, result], tools=[CLOCK], stream=True))
    assert "Ask.\n</think>\n\n" + CALL % ("clock", "{}") in script.prompts[-1]
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_the_examples_in_the_docs(server, script):
    script.say(CALL % ("weather", '{"city": "Oslo"}'))
    code = "\n".join(examples("agents.md")).replace(":8000", f":{server.port}")
    exec(code.replace('"unused"', repr(server.key)), {})
    assert any("17 °C" in prompt for prompt in script.prompts)


# Responses


def test_responses_has_codexs_kinds_of_tool(server, script):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__db__", "tools": [{"type": "function", "name": "get"}]},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
    ]
    script.say(CALL % ("mcp__db__get", "{}") + "\n" + CALL % ("patch", '{"input": "a\\nb"}'))
    said = [{"type": "web_search_call", "action": {}}, *HELLO]
    client = Responses(server, "").client
    *_, last = client.responses.create(model="any", input=said, tools=tools, stream=True)
    get, patch = output = last.response.output
    assert (get.name, get.namespace) == ("get", "mcp__db__")
    assert (patch.type, patch.input) == ("custom_tool_call", "a\nb")

    image = {"type": "input_image", "image_url": "data:,"}
    results = [
        {"type": "function_call_output", "call_id": get.call_id, "output": [image]},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
    ]
    client.responses.create(model="any", input=[*said, *output, *results], tools=tools)
    assert CALL % ("patch", '{"input": "a\\nb"}') in script.prompts[-1]
    assert CALL % ("mcp__db__get", "{}") in script.prompts[-1]
    assert "[image left out" in script.prompts[-1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "Nothing is stored"),
        ({"conversation": "conv_1"}, "Nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "Nothing is stored"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "item compaction is not"),
        ({"background": True}, "not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "no vision tower"),
        ({"input": [{"type": "function_call"}]}, "input.0.name: Field required"),
        ({"input": [{"type": ["message"]}]}, "must be an object"),
        ({"input": "a" * 3000}, "context of 2048"),
        ({"tool_choice": "required"}, "give tools too"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_responses_refuses(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        Responses(server, "").client.responses.create(**{"model": "any", "input": "a"} | fields)
    assert refusal.value.param == next(iter(fields))


@pytest.mark.parametrize("length", [3000, 200_000], ids=["counted", "plainly too long"])
def test_responses_tells_codex_of_a_full_context_by_an_event(server, length):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=server.key)
    with client, client.responses.stream(model="any", input="a" * length) as stream:
        *_, last = stream
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    post(server, "/v1/responses", 400, input="a", tool_choice="required", stream=True)


def test_responses_takes_tools_from_its_input(server, script):
    script.say(CALL % ("shell__run", "{}"))
    shell = {"type": "namespace", "name": "shell", "tools": [{"type": "function", "name": "run"}]}
    offer = {"type": "additional_tools", "role": "developer", "tools": [shell]}
    (call,) = post(server, "/v1/responses", input=[offer, *HELLO])["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "shell", "run")
    assert "shell__run" in script.prompts[-1]


def test_an_image_beside_a_result_becomes_a_placeholder(server, script):
    shown = {"role": "user", "content": [{"type": "image", "source": {}}]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Lost", "is_error": True}
    chat(server, [*HELLO, {"role": "tool", "content": "See"}, shown])
    post(server, "/v1/responses", input=[*HELLO, {"type": "function_call_output"}, shown])
    post(server, "/v1/messages", messages=[shown | {"content": [result, *shown["content"]]}])
    assert all("[image left out" in prompt for prompt in script.prompts[-3:])
    assert "Error: Lost" in script.prompts[-1]
    post(server, "/v1/messages", 400, messages=[shown])


def test_a_failure_in_a_stream_has_each_apis_shape(server, script, monkeypatch):
    monkeypatch.setattr("mlcspec.api.generation._Answer.step", lambda *arguments: 1 / 0)
    text = server.fetch("/v1/responses", {"input": "a", "stream": True}).text
    last = TypeAdapter(ResponseStreamEvent).validate_json(text.rpartition("data: ")[2])
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        Messages(server, "a").ask(stream=True)


# Messages


def test_messages_counts_the_prompt_that_it_reads(server, script):
    def note(number):
        return {"type": "text", "text": f"x-anthropic-billing-header: cch={number}"}

    client = Messages(server, "").client.messages
    system = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    tools = [{"name": "clock", "input_schema": {}}, {"type": "web_search_20250305", "name": "web"}]
    fields = {"model": "any", "messages": HELLO, "tools": tools}
    counted = client.count_tokens(**fields, system=[note(1), system]).input_tokens
    for number in range(2):
        usage = client.create(**fields, system=[note(number), system], max_tokens=1).usage
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert usage.input_tokens == 1 and "web" not in script.prompts[-1]
    long = [{"role": "user", "content": "a" * 3000}]
    assert client.count_tokens(model="any", messages=long).input_tokens > 3000


@pytest.mark.parametrize("speculative", [True, False])
@pytest.mark.parametrize(
    ("said", "blocks"),
    [
        ("<think>abcdefgh", ["abcd", "gh"]),  # a line end and the closer took two tokens' places
        ("<think>ab</think>cdef", ["ab", "cdef"]),
        ("a<think>bcdefg", ["a<think>bcdefg"]),
    ],
)
def test_messages_closes_a_thought_at_its_budget(server, script, said, blocks, speculative):
    script.say(said)
    thinking = {"type": "enabled", "budget_tokens": 5}
    reply = post(server, "/v1/messages", messages=HELLO, thinking=thinking, speculative=speculative)
    assert [block[block["type"]] for block in reply["content"]] == blocks


def test_messages_continues_an_answer_and_names_its_stop(server, script):
    script.say(" upon a time")
    begun = [*HELLO, {"role": "assistant", "content": "Once"}]
    reply = post(server, "/v1/messages", messages=begun, stop_sequences=["x", " a "])
    assert script.prompts[-1].endswith("Once")
    assert reply["content"] == [{"type": "text", "text": " upon"}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " a ")


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "kind", "words"),
    [
        ("", {"messages": HELLO}, "wrong", 401, "authentication_error", "x-api-key"),
        ("/batches", {}, "sesame", 404, "not_found_error", "not there"),
        ("/count_tokens", {}, "sesame", 400, "invalid_request_error", "messages"),
        ("", {"messages": [{"role": "user"}]}, "sesame", 400, "invalid_request_error", "content"),
        ("", b"{", "sesame", 400, "invalid_request_error", "not valid JSON"),
        (
            "",
            {"messages": [{"role": "user", "content": "a" * 3000}]},
            "sesame",
            400,
            "invalid_request_error",
            "prompt is too long: 3025 tokens > 2047 maximum",
        ),
    ],
    ids=lambda value: str(value)[:16],
)
def test_messages_has_its_own_errors(server, path, body, key, status, kind, words):
    reply = server.fetch(f"/v1/messages{path}", body, headers={"x-api-key": key})
    error = anthropic.types.ErrorResponse.model_validate_json(reply.text).error
    assert (reply.status, error.type) == (status, kind)
    assert words in error.message
