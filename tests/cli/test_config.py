"""What `serve` and `pull` take from flags, the environment and a config file."""

import json
from pathlib import Path

import pytest

from mlcspec.cli import serve
from mlcspec.cli.config_file import MOST_BYTES
from mlcspec.cli.service_flags import Service
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.vision.access import MediaAccess
from serving import built, examples
from support import VECTORS

FILE = """\
# port = 1
port = 9000
api-key = [
  "one",
  "two",
]
quantization = "q8"
overrides = "threads=2;max_num_sequence=3"

[[models]]
model = "org/chat"
served_model_name = ["chat", "gpt-4"]
additional_models = "./draft,draft.so"
quantization = "q4"
overrides = { threads = 1, context_window_size = 512 }

[[models]]
model = "weights/small"
"""


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "level", logger.level)
    (tmp_path / "etc/weights").mkdir(parents=True)
    (path := tmp_path / "etc/service.toml").write_text(FILE)
    return path


def test_each_model_has_its_own_settings_over_the_files(config):
    service = Service.read(str(config))
    chat, small = service.models
    assert (service.server.port, service.server.api_key) == (9000, ("one", "two"))
    assert (chat.names, chat.options.model) == (("chat", "gpt-4"), "org/chat")
    beside = [str(config.parent / name) for name in ("draft", "draft.so", "weights/small")]
    assert [*chat.options.additional_models[0], small.options.model] == beside
    assert small.as_written == "weights/small" and not small.options.additional_models
    assert (chat.options.quantization, small.options.quantization) == ("q4", "q8")
    overrides = chat.options.overrides.model_dump(exclude_none=True)
    assert overrides == {"threads": 1, "max_num_sequence": 3, "context_window_size": 512}


def test_a_file_from_windows_reads_like_a_clean_one(config):
    clean = Service.read(str(config))
    config.write_text(FILE.rstrip(), "utf-8-sig", newline="\r\n")
    assert Service.read(str(config)) == clean


def test_a_name_may_have_spaces_and_commas(config):
    config.write_text(FILE.replace('["chat", "gpt-4"]', '"Taë 7B, tuned"'))
    assert Service.read(str(config)).models[0].names == ("Taë 7B, tuned",)


def test_a_flag_beats_the_environment_which_beats_the_file(config, monkeypatch):
    variables = {"CONFIG": config, "PORT": 9001, "HOST": "::1", "ENABLE_DEBUG": "true", "MODE": ""}
    for name, value in (variables | {"OVERRIDES": "threads=5;prefill_chunk_size=9"}).items():
        monkeypatch.setenv(f"MLCSPEC_{name}", str(value))
    service = Service.read(host="localhost", overrides="threads=6", model=["third"], lora="adapter")
    server, (chat, _, third) = service.server, service.models
    assert (server.port, server.host, server.enable_debug) == (9001, "localhost", True)
    assert (chat.options.overrides.threads, chat.options.overrides.prefill_chunk_size) == (6, 9)
    assert (chat.options.lora, third.options.lora) == (None, "adapter")

    monkeypatch.setenv("MLCSPEC_PORT", "tcp://192.0.2.1:80")  # as Kubernetes sets it
    assert Service.read().server.port == 9000
    monkeypatch.setenv("MLCSPEC_PORT", "eighty")
    with pytest.raises(MlcspecError, match=r"^MLCSPEC_PORT: port is 'eighty'"):
        Service.read()


def test_a_variable_may_have_indented_and_blank_lines(monkeypatch):
    monkeypatch.setenv("MLCSPEC_MODEL", "org/a \r\n\n  org/b\n")
    monkeypatch.setenv("MLCSPEC_API_KEY", "tcp://key")
    service = Service.read()
    assert [each.options.model for each in service.models] == ["org/a", "org/b"]
    assert service.server.api_key == ("tcp://key",)


@pytest.mark.parametrize(
    ("sound", "faulty", "place", "words"),
    [
        ("port = 9000", "port = 90000", "2, key port", "65535"),
        ("port = 9000", "port = true", "2, key port", "not a switch"),
        (FILE, "api_key = false", "1, key api_key", "not a switch"),
        (FILE, 'api_key = "$KEY"', "1, key api_key", "Set MLCSPEC_API_KEY"),
        ('"two",', '"${KEY}",', "3, key api-key", "Set MLCSPEC_API_KEY"),
        (FILE, '[[model]]\nmodel = "a"', "1, key model", "[[models]]"),
        ("port = 9000", "prot = 9000", "2, key prot", "Did you mean port?"),
        ("port = 9000", "port: 9000", "2, key port", "not valid TOML"),
        ("port = 9000", "port = 1\nport = 2", "3, key port", "not valid TOML"),
        ("port = 9000", 'api_key = "x"', "3, key api-key", "set twice"),
        ("port = 9000", 'lora = "x"', "2, key lora", "for one model"),
        ('"two",', "two,", "3, key api-key", "not valid TOML"),
        ('"two",', "2,", "3, key api-key", "in quotes"),
        ('"org/chat"', "org/chat", "11, key model", "not valid TOML"),
        ('"org/chat"', '""', "11, key models.model", "empty"),
        ('model = "org/chat"', "", "10, key models", "needs one model"),
        ('model = "weights/small"', "", "17, key models", "needs one model"),
        ('"weights/small"', '"chat"', "18, key models.model", "Two models are called chat"),
        ("served_model_name", "names", "12, key models.names", "Use served_model_name"),
        ('"q4"', '"q44"', "14, key models.quantization", "q44"),
        ('"q8"', '["q8"]', "7, key quantization", "one value"),
        ('quantization = "q4"', 'device = "gpu"', "14, key models.device", "Unknown device"),
        ('quantization = "q4"', "port = 1", "14, key models.port", "above the first [[models]]"),
        ('quantization = "q4"', "max_model_len = 1", "14, key models.max_model_len", 's = "c'),
        ("= 512", "= 1", "15, key models.overrides.context_window_size", "greater"),
        ("threads=2", "thread=2", "8, key overrides", "Did you mean threads?"),
        (FILE, '\n[models]\nmodel = "a"', "2, key models", "[[models]]"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_key(config, sound, faulty, place, words):
    config.write_text(FILE.replace(sound, faulty))
    with pytest.raises(MlcspecError) as refusal:
        Service.read(str(config))
    assert str(refusal.value).startswith(f"{config}, line {place}: ")
    assert words in str(refusal.value) and "two" not in str(refusal.value).split(": ", 1)[1]


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        (b"", "Give a model"),
        (b"#" * (MOST_BYTES + 1), "no config file"),
        (b"a = " + b"[" * 5000, "nested too deep"),
    ],
    ids=["utf-16", "empty", "huge", "deep"],
)
def test_what_is_no_config_is_refused(config, contents, words):
    config.write_bytes(contents)
    with pytest.raises(MlcspecError, match=words):
        Service.read(str(config))


def test_the_manuals_file_is_read(config):
    config.write_text(examples("service.md", "toml")[0])
    assert [each.names[0] for each in Service.read(str(config)).models] == [
        "chat",
        "embed",
        "rerank",
    ]


def test_models_and_names_on_the_command_line(mlcspec, monkeypatch):
    def names(*arguments):
        mlcspec("serve", *arguments, "--port", 0)
        return [entry.names for entry in catalogs.pop()]

    catalogs = []
    monkeypatch.setattr(serve, "_run_here", lambda catalog, *_: catalogs.append(catalog))
    Path("here").mkdir()
    assert names("HF://org/a", "./here/") == [("org/a",), ("here",)]
    several = ["--served-model-name", "x", "y", "--embedding-model", "org/e"]
    assert names("org/a", *several) == [("x", "y"), ("org/e",)]
    assert "for one model" in mlcspec("serve", "org/a", "org/b", *several, status=1).err
    assert "Two models" in mlcspec("serve", "here", "./here", "--port", 0, status=1).err


def test_pull_builds_what_serve_would_and_goes_on_after_a_failure(mlcspec):
    flags = ["--quantization", "q0f32", "--device", "cpu", "--log-format", "json"]
    result = mlcspec("pull", "./missing", VECTORS / "target", *flags, status=1)
    first, *_, ready, last = map(json.loads, result.err.splitlines())
    assert first["level"] == "error" and "missing does not exist" in first["message"]
    assert ready["message"].endswith(f"is ready: q0f32 for cpu, in {built()[0]}.")
    assert last["message"] == "These could not be built: ./missing."
    assert not mlcspec("pull", VECTORS / "target", *flags, "--log-level", "WARNING").err


def test_a_file_lists_hosts_and_a_folder_for_images(config):
    config.write_text(
        'model = "any"\nallowed_local_media_path = "weights"\n'
        'allowed_media_domains = ["a.example", "b.example:81"]\nlimit_mm_per_prompt = 3'
    )
    expected = MediaAccess(("a.example", "b.example:81"), config.parent / "weights", 3)
    assert Service.read(str(config)).models[0].options.media == expected
