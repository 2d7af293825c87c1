"""Every way to send a picture gives the answer that Engine gives, from a tower that runs."""

import io
import json
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import anthropic
import openai
import pytest
from image_files import address, encoded, image_host, image_url, plain, text
from PIL import Image

from agent_clients import APIS, Chat, Messages, Responses
from chat_templates import published_template
from mlcspec import Engine, EngineConfig, MLCEngine
from mlcspec.cli import main
from mlcspec.cli.model_flags import ModelFlags
from mlcspec.vision import picture
from mlcspec.vision.decoding import opened
from serving import hosted
from tool_models import user

RED, BLUE = plain("red"), plain("blue")
# The penalty makes an answer follow the order of many logits, so that each picture has its own.
GREEDY = {"temperature": 0, "max_tokens": 40, "repetition_penalty": 100}
OPTIONS = {"quantization": "q0f32", "overrides": "threads=1"}
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


def part_in(api, data):
    if api is Messages and isinstance(data, bytes):
        source = {"type": "base64", "media_type": "image/png", "data": encoded(data)}
        return {"type": "image", "source": source}
    if api is Messages:
        return {"type": "image", "source": {"type": "url", "url": data}}
    if api is Responses:
        return {"type": "input_image", "image_url": address(data), "detail": "auto"}
    return image_url(data)


def question(data, api=Chat):
    return [
        part_in(api, data),
        text("What?") | ({"type": "input_text"} if api is Responses else {}),
    ]


@pytest.fixture(scope="module")
def host():
    with image_host({"/red.png": RED}) as host:
        yield host


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown")
    (folder / "a red.png").write_bytes(RED)
    (folder / "blue.png").write_bytes(BLUE)
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """With the template that its authors published."""
    folder = tmp_path_factory.mktemp("seeing")
    shutil.copytree(Path(__file__).parents[1] / "data/towers/gemma3", folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(published_template("gemma3"))
    return folder


@pytest.fixture(scope="module")
def engine(checkpoint, host, folder):
    listed = {"allowed_media_domains": [host.name], "allowed_local_media_path": folder}
    with Engine(checkpoint, "cpu", **OPTIONS, **listed) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with hosted(engine) as server:
        yield server


@pytest.fixture(scope="module")
def answers(engine):
    found = {data: engine.generate([user(question(data))], **GREEDY) for data in (RED, BLUE)}
    assert found[RED].text != found[BLUE].text
    return found


def ask(api, server, *history, stream=False):
    talk = api(server, "")
    talk.history = list(history)
    return talk.ask(stream, **GREEDY)


def assert_same(said, output):
    assert (said.text, said.prompt_tokens) == (output.text, output.usage.prompt_tokens)


@pytest.mark.parametrize("api", APIS.values())
def test_each_api_shows_the_model_its_picture(server, answers, host, folder, api):
    for data in (RED, BLUE):
        said = ask(api, server, user(question(data, api)), stream=data is RED)
        assert_same(said, answers[data])
    for url in (f"{host.url}/red.png", (folder / "a red.png").as_uri()):
        assert_same(ask(api, server, user(question(url, api))), answers[RED])
    with pytest.raises(REFUSED, match="The image is damaged"):
        ask(api, server, user(question(RED[:60], api)))
    with image_host({"/red.png": RED}) as unlisted:
        with pytest.raises(REFUSED, match="--allowed-media-domains"):
            ask(api, server, user(question(f"{unlisted.url}/red.png", api)))
        assert unlisted.connections == 0


def test_a_tools_result_may_hold_a_picture(engine, server):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}

    def histories(data):
        block = {"type": "tool_result", "tool_use_id": "a", "content": question(data, Messages)}
        return {
            Chat: [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "a", "content": question(data)},
            ],
            Responses: [
                {"type": "function_call", "call_id": "a"} | call["function"],
                {
                    "type": "function_call_output",
                    "call_id": "a",
                    "output": question(data, Responses),
                },
            ],
            Messages: [{"role": "assistant", "content": [use]}, user([block])],
        }

    texts = set()
    for data in (RED, BLUE):
        expected = engine.generate([user("Look"), *histories(data)[Chat]], **GREEDY)
        texts.add(expected.text)
        for api, history in histories(data).items():
            assert_same(ask(api, server, user("Look"), *history), expected)
    assert len(texts) == 2
    for api, history in histories(RED[:60]).items():
        with pytest.raises(REFUSED, match=r"in a tool.+s result: The image is damaged"):
            ask(api, server, user("Look"), *history)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_a_file_is_checked_once_for_each_caller(server, monkeypatch, path):
    data, checked = plain("teal") + path.encode(), []
    monkeypatch.setattr(picture, "opened", lambda file: checked.append(file) or opened(file))
    monkeypatch.setattr(picture.Picture, "image", Image.open(io.BytesIO(data)).copy())  # a tower's

    def checks(key, **fields):
        body = {"messages": [user(question(data))], "max_tokens": 1, **fields}
        assert replace(server, key=key).fetch(path, body).status == 200
        return len(checked)

    assert [checks("a"), checks("a"), checks("b"), checks("a", cache_salt="c")] == [1, 1, 2, 3]


def test_counting_includes_a_pictures_tokens(engine, server, answers):
    count = answers[RED].usage.prompt_tokens
    assert count > len(engine.tokenize([user("What?")])) + 2
    messages = [user(question(RED, Messages))]
    counted = Messages(server, "").client.messages.count_tokens(model="any", messages=messages)
    listed = json.loads(server.fetch("/tokenize", {"messages": [user(question(RED))]}).text)
    assert counted.input_tokens == listed["count"] == count


def test_other_ways_to_write_a_picture(server, answers):
    file = {"type": "file", "file": {"file_data": address(RED)}}
    for message in (user("What?") | {"images": [encoded(RED)]}, user([file, text("What?")])):
        assert_same(ask(Chat, server, message), answers[RED])
    document = {
        "type": "document",
        "source": {"type": "content", "content": question(RED, Messages)},
    }
    assert_same(ask(Messages, server, user([document])), answers[RED])


def test_python_takes_paths_bytes_and_pillows_images(engine, answers, tmp_path):
    (path := tmp_path / "blue.png").write_bytes(BLUE)
    config = EngineConfig(limit_mm_per_prompt=1, threads=1)
    with MLCEngine(engine.core.folder, "cpu", engine_config=config) as mlc:
        for image in (path, BLUE, Image.open(io.BytesIO(BLUE))):
            messages = [user([{"type": "image", "image": image}, text("What?")])]
            assert engine.generate(messages, **GREEDY).token_ids == answers[BLUE].token_ids
            reply = mlc.chat.completions.create(messages=messages, **GREEDY)
            assert reply.choices[0].message.content == answers[BLUE].text


def test_chat_shows_files(engine, checkpoint, folder, answers, monkeypatch, capsys):
    red, blue = folder / "a red.png", folder / "blue.png"
    lines = f"What?\n/reset\n/image {red}\nWhat?\n/image '{red}' {blue}\nWhat?\n/image {checkpoint}"
    settings = ";".join(f"{key}={value}" for key, value in GREEDY.items())
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    monkeypatch.setattr(ModelFlags, "open", lambda flags: nullcontext(engine))
    with pytest.raises(SystemExit):
        main(["chat", str(checkpoint), "--image", str(blue), "--set", settings])
    history = [user(question(RED)), {"role": "assistant", "content": answers[RED].text}]
    last = engine.generate([*history, user([image_url(RED), *question(BLUE)])], **GREEDY)
    out, err = capsys.readouterr()
    assert out == f"{answers[BLUE].text}\n{answers[RED].text}\n{last.text}\n"
    assert "is not a regular file" in err


def test_a_slip_in_a_files_name_does_not_end_a_chat(engine, folder, monkeypatch, capsys):
    slips = {
        "/image ~nobody-at-all/a.png": "~nobody-at-all/a.png cannot be opened",
        "/image my gone.png": "my gone.png cannot be opened",
        "/image ~/blue.png gone.png": "Error: gone.png cannot be opened",
        "/image": "Name a file",
        str(folder / "a red.png"): "write /image before",
    }
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setattr("sys.stdin", typed := io.StringIO("\n".join([*slips, "/stats"])))
    monkeypatch.setattr(typed, "isatty", lambda: True)
    monkeypatch.setattr(ModelFlags, "open", lambda flags: nullcontext(engine))
    with suppress(SystemExit):
        main(["chat", "any"])
    out, err = capsys.readouterr()
    assert all(words in err for words in slips.values()) and "No answer has finished" in out
