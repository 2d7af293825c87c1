"""Choose a model's conversation template, and find what opens a text and ends an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from mlcspec import templates
from mlcspec.artifact.config import TemplateConfig
from mlcspec.errors import MlcspecError, RequestError
from mlcspec.templates.render import compiled, render
from mlcspec.text import harmony
from mlcspec.text.tokenizer.files import TokenizerFiles

_PROBE = ({"role": "user", "content": "Question"}, {"role": "assistant", "content": "ProbeAnswer"})
_CALLS = [
    {"id": f"probe000{n}", "type": "function", "function": {"name": f"probe_{n}", "arguments": {}}}
    for n in (1, 2)
]
# The first Gemma 4 template ends no calls with its own, and gpt-oss's prints no second call.
_UNSHOWN_STOPS = ("<|tool_response>", harmony.CALL)


def find_template(
    conversation: TemplateConfig, own_source: str | None
) -> templates.Template | None:
    """None if the model's own is asked for, and it has none."""
    if conversation.roles:
        return templates.from_mlc(conversation.model_dump())
    elif conversation.name not in (None, templates.OWN):
        template = templates.named(str(conversation.name))
    elif own_source:
        compiled(own_source)  # a syntax error is better met now than by the first request
        template = _own(own_source)
    else:
        return None
    if conversation.system_message is None:
        return template
    return replace(template, system_message=conversation.system_message)


def with_stops(
    conversation: TemplateConfig,
    template: templates.Template,
    files: TokenizerFiles,
    tokenizer: Tokenizer,
) -> TemplateConfig:
    """Adds the template's stops. Those that are added tokens stop by their ids."""
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    stops = dict.fromkeys([*conversation.stop_str, *template.stops])
    ids = {*conversation.stop_token_ids, *(added[text] for text in stops if text in added)}
    if template.name == templates.OWN:
        # The token that closes an answer is often missing from eos_token_id.
        chat = _rendered(template, _PROBE, files.named_tokens)
        ending = chat.partition(_PROBE[-1]["content"])[2].lstrip()
        ids |= {index for text, index in added.items() if ending.startswith(text)}
    return conversation.model_copy(
        update={
            "name": template.name,
            "stop_str": tuple(text for text in stops if text not in added),
            "stop_token_ids": tuple(sorted(ids)),
        }
    )


def call_stops(files: TokenizerFiles, added: Mapping[str, int]) -> set[int]:
    """Tokens with which the model's own template ends a turn of calls, and no other turn."""
    sources = filter(None, (files.chat_template, files.tool_template))
    calling = {"role": "assistant", "content": "", "tool_calls": _CALLS}
    found = set()
    for template in map(_own, sources):
        chat = _rendered(template, [_PROBE[0], calling], files.named_tokens)
        before, second_call, ending = chat.rstrip().rpartition("probe_2")
        before += _rendered(template, [*_PROBE, _PROBE[0]], files.named_tokens, prompted=True)
        if second_call:  # what also closes the first call ends no turn
            found |= {text for text in added if ending.endswith(text) and text not in before}
        found |= {text for text in _UNSHOWN_STOPS if text in template.source}
    return {added[text] for text in found if text in added}


def opens_with_bos(files: TokenizerFiles) -> bool:
    """Whether the model's own template does, so that the model never met a text without one."""
    if not (files.chat_template and (bos := files.named_tokens.get("bos_token"))):
        return False
    template = _own(files.chat_template)
    chat = _rendered(template, _PROBE, files.named_tokens | {"bos_token": "ProbeBos"}).lstrip()
    # Some models name the mark that opens every turn as their BOS, and spell it out.
    return chat.startswith("ProbeBos") or (chat.startswith(bos) and chat.count(bos) == 1)


@lru_cache(maxsize=16)
def _own(source: str) -> templates.Template:
    """SmolVLM's prints nothing of a content that is plain text."""
    plain = templates.Template(templates.OWN, source)
    if "image" not in source:
        return plain
    forms = plain, replace(plain, needs_parts=True)
    marks = {"bos_token": "", "eos_token": ""}
    return next((each for each in forms if "ProbeAnswer" in _rendered(each, _PROBE, marks)), plain)


def _rendered(
    template: templates.Template,
    messages: Sequence[Mapping[str, Any]],
    named_tokens: Mapping[str, str],
    prompted: bool = False,
) -> str:
    """Empty if the template is not valid, or refuses. A worker that fails is neither."""
    try:
        compiled(template.source)
    except MlcspecError:
        return ""
    try:
        return render(template, messages, {**named_tokens, "add_generation_prompt": prompted})
    except RequestError:
        return ""
