"""The canitoolcall package's replies, spelled in bytes and each family's marks."""

from dataclasses import replace

import pytest
from canitoolcall.checks import case_status, run_checks
from canitoolcall.chunking import DEFAULT_STRATEGIES, split
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.parser import parser_type
from mlcspec.text.replies.parts import Reasoning, Text
from mlcspec.text.tools import Call, Toolset
from support import reply_tokens
from tool_models import FAMILIES, HARMONY

OURS = {
    "qwen3-hermes": "qwen3",
    "qwen3-xml": "qwen-xml",
    "llama": "llama",
    "mistral": "mistral",
    "gemma4": "gemma",
    "gpt-oss": HARMONY,
}
THEIRS = load_families()
FIXTURES = [
    fixture
    for fixture in load_fixtures()
    if fixture.family in OURS and "Llama-4" not in fixture.models[0]  # which we do not load
    # These spell marks in plain tokens, which takes their vocabulary: see check_harmony.
    if not fixture.id.startswith("gpt-oss/harmony-marker-in-")
]
# These keep the space between the text and a call. Others, of the same shape, drop it, as we do.
SPACE_DIFFERS = {"llama/l3-sglang-text-before-python-tag", "gemma4/sglang-text-before-call"}


def family_of(fixture):
    if fixture.models[0].endswith("v0.3"):
        return "mistral-list"
    if fixture.models[0].endswith("Magistral-Small-2506"):  # its thoughts are ordinary text
        usual = FAMILIES["mistral"]
        return replace(usual, template="Think in <think></think>." + usual.template)
    return OURS[fixture.family]


def parsed(form, groups, cut):
    parser = parser_type(form)(form)
    events = [event for group in groups for event in parser.push(group)] + parser.finish(cut)
    content, reasoning = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (Text, Reasoning)
    )
    calls = (ParsedToolCall(e.name, e.arguments) for e in events if isinstance(e, Call))
    return ParseResult(content=content, reasoning_content=reasoning, tool_calls=tuple(calls))


def test_the_fixtures_were_found():
    assert {fixture.family for fixture in FIXTURES} == OURS.keys() and len(FIXTURES) >= 268


@pytest.mark.faults
@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda fixture: fixture.id)
def test_fixture(family, fixture):
    tokenizer, theirs = family(family_of(fixture)), THEIRS[fixture.family]
    model = next(each for each in theirs.reference_models if each.repo == fixture.models[0])
    prompt = fixture.generation_prompt
    prompt = reply_tokens(tokenizer, model.default_generation_prompt if prompt is None else prompt)
    form = ReplyForm(tokenizer, prompt, Toolset(fixture.tools) if fixture.tools else None)
    ids, cut = reply_tokens(tokenizer, fixture.raw_output), "truncated" in fixture.tags
    special = set(tokenizer.added.values())
    streams = {way.id: parsed(form, split(ids, way, special), cut) for way in DEFAULT_STRATEGIES}
    rows = run_checks(fixture, theirs, Observation(parsed(form, [ids], cut), streams))
    wanted = Status.SOFT_PASS if fixture.id in SPACE_DIFFERS else Status.PASS
    assert case_status(rows) is wanted, {row.detail for row in rows}
