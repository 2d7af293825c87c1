"""The grammar of a whole reply: free reasoning, then text, JSON or calls as the request demands."""

from collections.abc import Mapping
from contextlib import suppress

from mlcspec.errors import RequestError
from mlcspec.log import logger
from mlcspec.text.calls.values import dumps
from mlcspec.text.grammars.errors import blaming, refusal
from mlcspec.text.grammars.grammar import Grammar, faults
from mlcspec.text.grammars.lark import ANY_TEXT, Lark, escaped, lacking
from mlcspec.text.grammars.regular import as_regex
from mlcspec.text.grammars.schema import ANY_OBJECT, Schema, structure_of
from mlcspec.text.grammars.trial import Requester
from mlcspec.text.replies import harmony_grammar
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.tools import Tool

_TOOLS = "tools", "The tools' schemas"
_NO_BARE_CALL = rf'{ANY_TEXT} & ~/\s*\{{\s*"(name|type)"(?s:.*)/'


def reply_grammar(form: ReplyForm, requester: Requester) -> Grammar | None:
    """None if anything may be written. May take seconds."""
    if form.holds_calls:
        return _for_calls(form, requester)
    if constraint := form.constraint:
        lark = Lark(form.tokenizer, requester)
        answer = constraint.rule(lark)
        answer = harmony_grammar.answer(form, lark, answer) if form.is_harmony else answer
        text = lark.grammar(f"{_thought(form, lark)} {answer}")
        return Grammar(form.tokenizer, text, constraint.blame, requester)
    if form.calls and not form.can_call:
        lark = Lark(form.tokenizer, requester)
        with blaming("tools"):
            text = lark.grammar(f"{_thought(form, lark, gap=False)} {_words(form, lark)}")
        return Grammar(form.tokenizer, text, _TOOLS, requester)
    return None


def _for_calls(form: ReplyForm, requester: Requester) -> Grammar:
    """A call that the model is free to make is held to its schema only if that is strict.

    One that it must make is held at least to the structure of its schema.
    """
    assert form.tools
    held = [tool for tool in form.tools.callable if tool.strict or form.tools.required]
    lark = Lark(form.tokenizer, requester)
    schemas = {tool.name: _schema(tool, lark) for tool in held}

    def grammar() -> Grammar:
        return Grammar(form.tokenizer, _with_calls(form, schemas, requester), _TOOLS, requester)

    with suppress(RequestError):
        return grammar()
    if form.constraint and not form.tools.required:
        Grammar.for_constraint(form.tokenizer, form.constraint, requester)  # raises, if to blame
    refused = _refused(form, held, schemas, requester)
    if strict := [error for tool, error in refused if tool.strict]:
        raise strict[0]
    # If each can be enforced alone, they are too much together.
    loose = [tool for tool, _ in refused] or [tool for tool in held if not tool.strict]
    with blaming("tools"):
        schemas |= {tool.name: structure_of(tool.parameters) for tool in loose}
    if still := _refused(form, loose, schemas, requester):
        raise still[0][1]
    made = grammar()
    cause = refused[0][1] if refused else "The tools' schemas are too large to enforce together."
    logger.warning(f"{cause} Only keys, types and listed values are enforced.")
    return made


def _schema(tool: Tool, lark: Lark) -> Schema:
    if not tool.grammar:
        return tool.parameters
    with blaming("tools", _subject(tool)):
        lark.check()
        (key,) = tool.parameters["properties"]
        value = {"type": "string", "pattern": f"^(?:{as_regex(*tool.grammar)})$"}
    closed = {"required": [key], "additionalProperties": False}
    return {"type": "object", "properties": {key: value}, **closed}


def _refused(
    form: ReplyForm, tools: list[Tool], schemas: Mapping[str, Schema], requester: Requester
) -> list[tuple[Tool, RequestError]]:
    """Those whose schemas cannot be enforced even alone. They share one allowance of time."""
    refused, written, shared = [], [], Lark(form.tokenizer, requester)
    for tool in sorted(tools, key=lambda tool: not tool.strict):
        try:
            lark = shared.blank()
            written.append((tool, lark.grammar(_call(form, lark, tool, schemas[tool.name]))))
        except RequestError as error:
            refused.append((tool, error))
    found = faults(form.tokenizer, [text for _, text in written], "tools", requester)
    for (tool, _), fault in zip(written, found, strict=True):
        refused += [(tool, refusal(fault, "tools", _subject(tool)))] if fault else []
    return refused


def _with_calls(form: ReplyForm, schemas: Mapping[str, Schema], requester: Requester) -> str:
    """The tools that are not in `schemas` take any object."""
    assert form.calls and form.tools
    calls, tools, lark = form.calls, form.tools, Lark(form.tokenizer, requester)
    rules = [_call(form, lark, tool, schemas.get(tool.name, ANY_OBJECT)) for tool in tools.callable]
    with blaming("tools"):
        if form.is_harmony:
            return _with_harmony_calls(form, lark, lark.either(rules))
        blocks = lark.rule(calls.blocks_rule(lark, lark.either(rules), tools.parallel))
        opener = lark.mark(calls.opener) + "?" * calls.opener_is_optional
        if tools.required:
            answers = [f"{opener} {blocks}"]
        elif form.constraint:
            answers = [f"{opener} {blocks}", form.constraint.rule(lark)]
        elif calls.opener_is_optional:
            answers = [f"{opener} {blocks}", lark.terminal(_NO_BARE_CALL) + "?"]
        else:
            banned = [form.thought.opener] if form.thought else []
            answers = [
                f"{lark.through(calls.opener, *banned)} {blocks}",
                lark.without(calls.opener, *banned),
            ]
        gap = tools.required or form.constraint is not None
        return lark.grammar(f"{_thought(form, lark, gap)} {lark.either(answers)}")


def _with_harmony_calls(form: ReplyForm, lark: Lark, call: str) -> str:
    assert form.tools
    is_free = not (form.tools.required or form.constraint)
    answers = [harmony_grammar.call(form, lark, call, may_speak=is_free)]
    if not form.tools.required:
        held = form.constraint.rule(lark) if form.constraint else None
        answers.append(harmony_grammar.answer(form, lark, held))
    return lark.grammar(f"{_thought(form, lark)} {lark.either(answers)}")


def _call(form: ReplyForm, lark: Lark, tool: Tool, schema: Schema) -> str:
    assert form.calls
    with blaming("tools", _subject(tool)):
        lark.check()
        return lark.rule(form.calls.call_rule(lark, tool.name, schema, tool.strict))


def _thought(form: ReplyForm, lark: Lark, gap: bool = True) -> str:
    """A turn cannot end inside it. `gap`: what follows has no room for blank lines of its own."""
    if form.is_harmony:
        return harmony_grammar.thought(form, lark)
    if not form.thought or not (form.starts_in_thought or form.expects_thought):
        return ""
    rest = lark.through(form.thought.closer) + " /\\n{1,2}/?" * gap
    return rest if form.starts_in_thought else f"({lark.mark(form.thought.opener)} {rest})?"


def _words(form: ReplyForm, lark: Lark) -> str:
    """Text, so with no added token. Nor may it spell out a marker, or call without one."""
    assert form.calls and form.tools
    if form.is_harmony:
        return harmony_grammar.answer(form, lark)
    conditions = [lacking(*form.calls.marks, *form.calls.tags)]
    if form.calls.calls_are_objects:
        names = "|".join(escaped(dumps(name)[:-1]) for name in form.tools.by_name)
        conditions.append(rf'~/(?s:.*)"name"\s*:\s*(?:{names})(?s:.*)/')
    return lark.terminal(" & ".join(conditions)) + "?"


def _subject(tool: Tool) -> str:
    return f"The {'grammar' if tool.grammar else 'schema'} of the tool {tool.name!r:.80}"
