"""Paired runs with and without speculation. A machine's speed drifts, so only ratios count."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from mlcspec.engine.drafters.ngrams import Ngrams
from mlcspec.engine.engine import Engine
from mlcspec.engine.loop import Loop
from mlcspec.engine.speculation.timing import pass_seconds
from mlcspec.engine.stats import Stats
from mlcspec.errors import MlcspecError
from mlcspec.text.prompt_file import FilePrompt

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.jsonl")
ROW_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
ROW_CONTEXT = 256


@dataclass(frozen=True)
class Measurement:
    answers: list[list[int]]
    seconds: float
    before: Stats
    after: Stats

    def spent(self, total: str) -> float:
        return float(getattr(self.after, total) - getattr(self.before, total))

    @property
    def tokens_per_s(self) -> float:
        """Decoding, with the draft's reading of the prompt."""
        return self.spent("decode_tokens") / self.spent("decode_s")


@dataclass(frozen=True)
class Pair:
    category: str
    plain: Measurement
    speculative: Measurement


@dataclass(frozen=True)
class Summary:
    """Medians over pairs."""

    runs: int
    plain_tokens_per_s: float
    speculative_tokens_per_s: float
    speed_up: float
    end_to_end_speed_up: float
    tokens_per_round: float
    identical: bool


def run(engine: Engine, prompts: Sequence[Any], **settings: Any) -> Measurement:
    def totals() -> Stats:
        return engine.core.worker.call(lambda loop: replace(engine.core.stats))

    before, start = totals(), time.perf_counter()
    answers = [output.token_ids for output in engine.generate(prompts, **settings)]
    return Measurement(answers, time.perf_counter() - start, before, totals())


def remember(engine: Engine, questions: Sequence[FilePrompt], **settings: Any) -> None:
    """Let an engine with no prefix cache keep these answers, and no later one, to draft from."""
    drafters = engine.core.worker.call(lambda loop: loop.drafters)
    index = next((drafter for drafter in drafters if isinstance(drafter, Ngrams)), None)
    if index is None:
        raise MlcspecError(
            "--after would change nothing: earlier answers are used only under --speculative-mode "
            "auto, with no spec_draft_length."
        )
    index.remembers = True
    engine.generate([question.messages for question in questions], **settings)
    index.remembers = False


def run_pairs(
    engine: Engine, questions: Sequence[FilePrompt], concurrency: int, **settings: Any
) -> Iterator[Pair]:
    """A pair for each question. In a batch it is joined by the next ones of its category."""
    for turn, question in enumerate(questions):
        rotated = *questions[turn:], *questions[:turn]
        alike = [other for other in rotated if other.category == question.category]
        batch = [alike[index % len(alike)].messages for index in range(concurrency)]
        order = (False, True) if turn % 2 else (True, False)
        runs = {on: run(engine, batch, speculative=on, seed=turn, **settings) for on in order}
        yield Pair(question.category, runs[False], runs[True])


def summarize(pairs: Sequence[Pair]) -> Summary | None:
    """None if every answer ended at its first token."""
    timed = [(p.plain, p.speculative) for p in pairs if p.plain.spent("decode_tokens")]
    if not timed:
        return None
    return Summary(
        len(timed),
        median(plain.tokens_per_s for plain, _ in timed),
        median(drafted.tokens_per_s for _, drafted in timed),
        median(drafted.tokens_per_s / plain.tokens_per_s for plain, drafted in timed),
        median(plain.seconds / drafted.seconds for plain, drafted in timed),
        median(d.spent("decode_tokens") / d.spent("verify_rounds") for _, d in timed),
        all(pair.plain.answers == pair.speculative.answers for pair in pairs),
    )


def round_milliseconds(pairs: Sequence[Pair]) -> dict[str, float]:
    """Where the time of one request's speculative round goes."""
    rounds = sum(pair.speculative.spent("verify_rounds") for pair in pairs)
    return {
        part: 1000 * sum(pair.speculative.spent(f"{part}_s") for pair in pairs) / rounds
        for part in ("draft", "verify", "commit")
    }


def row_costs(engine: Engine, repeats: int = 7) -> dict[int, tuple[float, float]]:
    """Rows -> (milliseconds, times one row). The engine must be idle and cache no prefixes."""

    def measure(loop: Loop) -> list[dict[int, float]]:
        most = min(loop.slots.capacity, loop.target.max_rows)
        counts = [count for count in ROW_COUNTS if count <= most]
        context = min(ROW_CONTEXT, loop.slots.capacity - counts[-1])
        for start in range(0, context, counts[-1]):
            pass_seconds(loop.target, loop.columns, counts[-1], min(start, context))
        return [
            {count: pass_seconds(loop.target, loop.columns, count, context) for count in counts}
            for _ in range(repeats)
        ]

    times = engine.core.worker.call(measure)
    return {
        count: (1000 * median(t[count] for t in times), median(t[count] / t[1] for t in times))
        for count in times[0]
    }
