"""What the answers to one prompt may look like: whether they reason, and what they may call."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from mlcspec.text import harmony
from mlcspec.text.grammars.constraint import Constraint
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.thoughts import HARMONY
from mlcspec.text.tools import Toolset


class ReplyForm:
    """The state of reasoning comes from the prompt, since a template may overrule the request."""

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        prompt_ids: Sequence[int],
        tools: Toolset | None = None,
        constraint: Constraint | None = None,
        continues: bool = False,
    ) -> None:
        """`continues`: the prompt ends inside a message, so the reply's first space counts."""
        self.continued_ids = prompt_ids[-8:] if continues else ()
        self.tokenizer, self.prompt_ids = tokenizer, prompt_ids
        self.tools, self.constraint = tools, constraint
        chat = tokenizer.chat
        self.calls = chat.calls if chat and tools else None
        self.can_call = bool(self.calls and tools and tools.callable)
        self.thought = thought = chat.thought if chat else None
        self.is_harmony = thought is HARMONY
        last = self._last_messages() if self.is_harmony else self._last_turn() if thought else ""
        self.starts_in_thought = bool(thought and thought.is_open_after(last))
        has_thought = bool(thought and thought.closer in last and not self.starts_in_thought)
        self.starts_in_answer = has_thought and continues
        if self.is_harmony:
            self.starts_in_answer = last.endswith(harmony.MESSAGE) and not self.starts_in_thought
        # Otherwise a thought is read, but not awaited.
        self.may_think = bool(thought) and not (has_thought or self.starts_in_answer)

    @property
    def holds_calls(self) -> bool:
        """Whether a grammar decides how calls are written."""
        if not (self.can_call and (tools := self.tools)):
            return False
        strict = any(tool.strict for tool in tools.callable)
        return strict or tools.required or not tools.parallel or self.constraint is not None

    @property
    def expects_thought(self) -> bool:
        """A thought in ordinary text is written only if the prompt asks for one."""
        if not (self.thought and self.may_think):
            return False
        opener = self.thought.opener
        return opener in self.tokenizer.added or opener in self.tokenizer.decode(self.prompt_ids)

    def marker_ids(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of the texts that spell a marker's token, by its id."""
        added, chat = self.tokenizer.added, self.tokenizer.chat
        return {added[t]: t for t in texts if chat and t in added and t in chat.markers}

    def _last_messages(self) -> str:
        """The header that a prompt in Harmony ends with or is past, after any empty thought."""
        tokenizer, ids = self.tokenizer, [*self.prompt_ids]
        start, message = (tokenizer.added[mark] for mark in (harmony.START, harmony.MESSAGE))
        last = [*takewhile(lambda token: token != start, reversed(ids))][::-1]
        if message in last:
            return tokenizer.decode(last[: last.index(message) + 1], skip_special_tokens=False)
        no_thought = HARMONY.around("")
        ending = tokenizer.decode(ids[-len(no_thought) :], skip_special_tokens=False)
        return no_thought if ending.endswith(no_thought) else ""

    def _last_turn(self) -> str:
        """Where a thought has tokens for marks, it spells only those: text cannot imitate them."""
        assert self.thought and self.tokenizer.chat
        added, marks = self.tokenizer.added, (self.thought.opener, self.thought.closer)
        turn_ids = {added[text] for text in self.tokenizer.chat.turn_markers}
        ids = list(takewhile(lambda token: token not in turn_ids, reversed(self.prompt_ids)))[::-1]
        if all(mark in added for mark in marks):
            ids = [token for token in ids if token in (added[marks[0]], added[marks[1]])]
        return self.tokenizer.decode(ids, skip_special_tokens=False)
