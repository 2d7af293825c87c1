"""gpt-oss's reasoning and calls through the official clients, on all three APIs."""

import pytest

from agent_clients import APIS, ask_every_way
from scripted import scripted_engine
from serving import hosted
from tool_models import HARMONY

pytestmark = pytest.mark.faults

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, PARIS = {"name": "weather", "parameters": CITY}, ("weather", {"city": "Paris"})
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"<|channel|>analysis<|message|>Ask.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    with scripted_engine(folder, HARMONY) as engine, hosted(engine) as server:
        yield server, engine.core.sampling, engine


@pytest.mark.parametrize("api", APIS)
def test_a_loop_of_call_result_and_answer(served, api):
    server, script, _ = served
    talk = APIS[api](server, "Weather?", [WEATHER], "Be brief.")
    with talk.client:
        script.say(f"{THOUGHT}{PREAMBLE}{CALL}<|call|>")
        first = ask_every_way(talk, thinking=True)
        assert (first.reasoning, first.text) == ("Ask.", "One moment.")
        assert (first.calls, first.ending) == ([PARIS], "tool_calls")
        assert "developer<|message|># Instructions\n\nBe brief." in script.prompts[-1]

        talk.answer(first, "Sunny")
        script.say(f"{THOUGHT}{FINAL}It is sunny.<|return|>")
        second = ask_every_way(talk, thinking=True)
        assert (second.text, second.calls, second.ending) == ("It is sunny.", [], "stop")
        assert f"Weather?{NEXT}{THOUGHT}{PREAMBLE} to=functions.weather" in script.prompts[-1]
        assert second.cached_tokens > first.prompt_tokens + len("Ask.One moment.")

        script.say(f"{CALL}<|call|>")
        forced = talk.ask(stream=True, thinking=False, choice="weather")
        assert (forced.reasoning, forced.text, forced.calls) == ("", "", [PARIS])
        script.say(f'{THOUGHT}{FINAL}{{"city": "Rome"}}<|return|>')
        assert talk.ask(thinking=True, choice="none", schema=CITY).text == '{"city": "Rome"}'


@pytest.mark.parametrize("constraint", [{"json_schema": CITY}, {"regex": r"\{.*\}"}])
def test_an_engines_constraint_starts_after_the_final_channels_header(served, constraint):
    _, script, engine = served
    script.say('{"city": "Rome"}<|return|>')
    output = engine.generate([{"role": "user", "content": "Where?"}], **constraint)
    assert output.text == '{"city": "Rome"}'
    assert script.prompts[-1].endswith(f"Where?{NEXT}{FINAL}")


def test_an_engines_chat_has_its_reasoning_in_tags(served):
    _, script, engine = served
    script.say(f"{THOUGHT}{FINAL}It is sunny.<|return|>")
    output = engine.generate([{"role": "user", "content": "Weather?"}])
    assert output.text == "<think>\nAsk.\n</think>\n\nIt is sunny."
