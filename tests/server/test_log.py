"""What the log and the metrics say of each request."""

import json
import logging
import re
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mlcspec.log import Notes, log_event, logger
from serving import held, hosted, wait_until

TEXT = "/v1/completions"
SECRET = "xyzzy"


def test_the_start_names_what_runs(server):
    starting, loaded = (
        next(line for line in server.log if word in line) for word in (" Starting ", " Loaded ")
    )
    assert re.search(r"version=\d+\.\d+", starting)
    facts = r"model=\S+ .*quantization=q0f32 device=cpu .*draft=\S+q4f16_1\S+ .*context=256"
    assert re.search(facts, loaded)


def test_each_request_has_one_line_without_its_text(engine, caplog):
    def lines():
        return [r.event for r in caplog.records if r.getMessage().startswith("Request ")]

    body = {"prompt": SECRET, "max_tokens": 5, "n": 2, "ignore_eos": True}
    with caplog.at_level(logging.INFO, "mlcspec"), hosted(engine, api_keys=["unused"]) as server:
        usage = json.loads(server.fetch(f"{TEXT}?{SECRET}", body).text)["usage"]
        server.fetch(TEXT, body | {"temperature": SECRET})
        server.fetch(TEXT, body, headers={"x-api-key": SECRET})
        server.fetch(f"/{SECRET}", method=SECRET)
        server.fetch("/health")
        with held(engine):
            with closing(server.send(TEXT, body | {"stream": True})) as leaving:
                leaving.getresponse().close()
            wait_until(lambda: len(lines()) == 5)
        metrics = server.fetch("/metrics").text

    whole, *_, left = lines()
    seen = [(line["route"], line["status"]) for line in lines()]
    assert seen == [(TEXT, 200), (TEXT, 400), (TEXT, 401), ("other", 404), (TEXT, 499)]
    assert (whole["prompt_tokens"], whole["completion_tokens"]) == (usage["prompt_tokens"], 10)
    assert whole["decode_tokens_per_s"] == round(usage["extra"]["decode_tokens_per_s"], 1)
    assert (whole["model"], left["completion_tokens"]) == (engine.core.name, 0)
    assert SECRET not in caplog.text + metrics

    families = {family.name: family for family in text_string_to_metric_families(metrics)}
    counts = {s.labels["status"]: s.value for s in families["http_requests"].samples}
    assert counts == dict.fromkeys(["200", "400", "401", "404", "499"], 1)
    old, new = families["completion_tokens_sum"], families["completion_tokens"]
    assert old.samples[0][1:] == new.samples[0][1:] and new.type == "counter"
    assert new.samples[0].labels == {"model": engine.core.name}


@pytest.mark.parametrize("as_json", [False, True])
def test_an_event_takes_one_line(as_json, capsys, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [Notes(as_json)])
    log_event("Loaded", {"model": 'a "b"\nc', "context": 8, "absent": None}, logging.WARNING)
    (line,) = capsys.readouterr().err.splitlines()
    if as_json:
        fields = json.loads(line)
        line = fields.pop("time")
        assert fields == {
            "level": "warning",
            "message": "Loaded",
            "model": 'a "b"\nc',
            "context": 8,
        }
    else:
        assert line.endswith(r' Loaded model="a \"b\"\nc" context=8')
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}\+00:00", line)
