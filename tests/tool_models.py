"""Tokenizers for the tiny target, each with one family's marks and published template."""

import json
from dataclasses import dataclass

from chat_templates import published_template
from mlcspec.text.grammars.constraint import Constraint
from mlcspec.text.grammars.trial import Requester
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.grammar import reply_grammar
from mlcspec.text.replies.parser import parser_type
from mlcspec.text.replies.parts import Reasoning, Text
from mlcspec.text.tools import Call, Toolset
from support import VECTORS, reply_tokens

# trl has none of Granite's. Its instructions are in the default system message, and its thoughts
# are ordinary text.
_GRANITE = """
{%- macro turn(role, text) %}{{ "<|start|>" ~ role ~ "\\n" ~ text ~ "<|end|>" }}{% endmacro %}
{%- set how = "Use <think></think> and <response></response>." if thinking else "Help." %}
{%- set default = "Call with <|tool_call|> and a list." if tools else how %}
{%- set has_system = messages[0].role == "system" %}
{{- turn("system", messages[0].content if has_system else default) }}
{{- turn("tools", tools | tojson) if tools }}
{%- for m in messages[has_system | int :] %}{{ turn(m.role, m.content) }}{% endfor %}
{{- "<|start|>assistant\\n" if add_generation_prompt }}"""


@dataclass(frozen=True)
class Family:
    template: str
    special: tuple[str, ...]
    ordinary: tuple[str, ...] = ()  # added tokens that are not special

    def files(self):
        """They replace those of vectors/target, whose 288 rows have room for the tokens."""
        tokenizer = json.loads((VECTORS / "target/tokenizer.json").read_text())
        added = tokenizer["added_tokens"]
        for text in (*self.special, *self.ordinary):
            entry = {"id": 256 + len(added), "content": text, "special": text in self.special}
            added.append(added[0] | entry)
        return {"tokenizer.json": json.dumps(tokenizer), "chat_template.jinja": self.template}


def _tokens(text):
    return tuple(text.split())


_CHATML = _tokens("<|im_start|> <|im_end|>")
_TAGS = _tokens("<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>")
_MISTRAL = _tokens(
    "[INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] "
    "[TOOL_RESULTS] [/TOOL_RESULTS]"
)
_NEW_MISTRAL = _tokens("[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS] [CALL_ID] [THINK] [/THINK]")
_GEMMA_4 = _tokens(
    "<|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> "
    '<|"|> <|channel> <channel|> <|think|>'
)
_VOCABULARIES = {  # by the start of a template's name: special tokens, then ordinary ones
    "deepseek": (("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"), _TAGS[:2]),
    "gemma4": (_GEMMA_4, ()),
    "gemma": (_tokens("<start_of_turn> <end_of_turn>"), ()),
    "gptoss": (_tokens("<|start|> <|channel|> <|constrain|> <|message|> <|call|> <|return|>"), ()),
    "llama": (_tokens("<|start_header_id|> <|end_header_id|> <|eot_id|> <|python_tag|>"), ()),
    "mistral_medium": (_MISTRAL + _NEW_MISTRAL, ()),
    "mistral": (_MISTRAL, ()),
    "phi": ((*_CHATML, *_tokens("<|im_sep|> <|system|> <|user|> <|assistant|>")), ()),
    "qwen2": (_CHATML, _TAGS[2:4]),
    "qwen3": (_CHATML, _TAGS),
    "smollm2": (_CHATML, ()),
    "smollm3": (_CHATML, _TAGS),
    "tinyllama": ((), ()),
}


def published(name):
    """The family of a template in trl."""
    tokens = next(each for start, each in _VOCABULARIES.items() if name.startswith(start))
    return Family(published_template(name), *tokens)


FAMILIES = {
    "smollm3": published("smollm3_v2"),
    "qwen3": published("qwen3"),
    "qwen-xml": published("qwen3_6"),
    "untokenized": Family(published_template("qwen3"), _CHATML),
    "granite": Family(_GRANITE, ("<|start|>", "<|tool_call|>")),
    "llama": published("llama3_1"),
    "mistral-list": published("mistral_nemo"),
    "mistral": published("mistral_medium_3_5"),
    "gemma": published("gemma4_v5"),
}

HARMONY = published("gptoss")  # apart from those: no tag opens its calls


def tool(name, strict=False, **properties):
    """All its parameters are required."""
    parameters = {
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    function = {"name": name, "parameters": {"type": "object"} | parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named(name):
    return {"type": "function", "function": {"name": name}}


def user(content):
    return {"role": "user", "content": content}


def form_of(tokenizer, tools=None, choice="auto", parallel=True, schema=None, **options):
    offered = Toolset(tools, choice, parallel) if tools else None
    prompt = tokenizer.encode_chat([user("Hi")], tools=offered, **options)
    return ReplyForm(
        tokenizer, prompt, offered, None if schema is None else Constraint("json_schema", schema)
    )


def grammar_of(form):
    return reply_grammar(form, Requester())


def read(form, reply, cut=False, **options):
    """The reasoning, the text and the calls of a reply, which is text or token ids."""
    parser = parser_type(form)(form, **options)
    ids = reply_tokens(form.tokenizer, reply) if isinstance(reply, str) else reply
    events = parser.push(ids) + parser.finish(cut)
    texts = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Text))
    return *texts, [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, Call)]


def allows(grammar, tokenizer, text):
    """Whether the text can be written, and the turn then ended."""
    grammar = grammar.copy()
    for token in [*reply_tokens(tokenizer, text), tokenizer.stop_token_ids[0]]:
        if not grammar.allowed()[token]:
            return False
        grammar.accept(token)
    return True
