"""The sections that time mlcspec on one device."""

import logging
import time
from functools import partial
from statistics import mean

from bundle.bench import ACCEPTANCE, Bench, WrongGuesses
from bundle.kernel_times import KernelTimes, load_profiler
from bundle.results import RATE
from mlcspec.engine.devices import self_check
from mlcspec.log import logger


def measure(results, shape, sections, models, check, wait_for_turn):
    """`models` are the folders of the target and its head."""
    logging.basicConfig(format=f"[{results.engine}] %(message)s")
    logger.setLevel(logging.INFO)
    self_check.check = partial(_noted, results, self_check.check) if check else _unchecked
    start, drafts = time.perf_counter(), bool({"rounds", "kernels"} & {*sections})
    bench = Bench(results.engine, shape, *models[: 1 + drafts])
    paths = ", ".join(bench.loop.target.library.fast_paths) or "no fast paths"
    took = f"started in {time.perf_counter() - start:.1f} s"
    results.note("device", f"{bench.engine.core.device.name}, with {paths}, {took}")
    if "kernels" in sections:
        load_profiler()
    wait_for_turn()
    with bench.engine:
        for section, run in SECTIONS.items():
            if section in sections:
                with results.attempting(section):
                    run(bench, results)


def _noted(results, check, *arguments):
    start, result = time.perf_counter(), check(*arguments)
    if faults := result.faults():
        results.add("failures", "self-check", faults)
    else:
        near = ", near the CPU's results," * result.met_the_cpu
        results.note("self-check", f"passed{near} in {time.perf_counter() - start:.1f} s")
    return result


def _unchecked(*arguments):
    return self_check.CheckResult()


def prefill(bench, results):
    first, *longer = bench.shape.contexts
    # The last of each length stays cached for the other sections.
    seconds = min(bench.prefill_seconds(bench.prompt(first, index)) for index in (3, 2, 1, 0))
    results.prefill(first, first / seconds)
    for context in longer:
        results.prefill(context, context / bench.prefill_seconds(bench.prompt(context)))


def decode(bench, results):
    for context in bench.shape.contexts:
        results.decode(context, bench.decode_rate([bench.prompt(context)]))
    first = bench.shape.contexts[0]
    results.decode(first, bench.decode_rate([bench.prompt(first)], temperature=0), "greedy")


def rows(bench, results):
    for context in bench.shape.contexts:
        prompt, counts = bench.prompt(context), bench.shape.rows_after(context)
        results.passes(context, {count: bench.pass_seconds(prompt, count) for count in counts})


def requests(bench, results):
    for count in bench.shape.requests:
        results.requests(count, bench.decode_rate(_prompts(bench, count)))


def rounds(bench, results):
    prompt = bench.prompt(bench.shape.contexts[0])
    (plain,) = bench.generate([prompt], 4 * bench.shape.answer)
    for guesses in bench.shape.guesses:
        # The first answer makes the graphs, of which a head has one for each count accepted.
        _, *usages = (bench.scripted(prompt, plain.token_ids, guesses) for _ in range(3))
        name = f"{guesses} guesses, {ACCEPTANCE:.0%} right by script"
        results.add("rounds", name, mean(u.decode_tokens_per_s for u in usages), RATE)
        gains = ((usage.completion_tokens - 1) / usage.verify_rounds for usage in usages)
        results.add("rounds", name, mean(gains), "tokens/round")


def kernels(bench, results):
    """Last, since a profiler slows every launch that follows it."""
    shape, first = bench.shape, bench.shape.contexts[0]
    with KernelTimes():  # its first use must be on the thread that imported it
        bench.generate(_prompts(bench, 1), 1)

    def profile(case, prompts, drafters=(), guesses=0):
        times = KernelTimes()
        bench.run_rounds(prompts, drafters, guesses, partial(times.bracket, shape.rounds))
        times.report(results, case, shape.rounds)

    for context in dict.fromkeys([first, shape.contexts[-1]]):
        prompt = bench.prompt(context)
        profile(f"one row after {context:,}", [prompt])
        profile(f"8 rows after {context:,}", [prompt], [WrongGuesses(7)], 7)
        cached, times = prompt if context != first else [], KernelTimes()
        with times:
            bench.prefill_seconds(cached + bench.prompt(first, index=1 << 20))
        times.report(results, f"prefill of {first:,} after {len(cached):,}", 1)
    profile(f"{shape.requests[-1]} requests", _prompts(bench, shape.requests[-1]))
    guesses = shape.guesses[len(shape.guesses) // 2]
    profile(f"a round of {guesses} guesses", _prompts(bench, 1), bench.head, guesses)


def _prompts(bench, count):
    return [bench.prompt(bench.shape.contexts[0], index) for index in range(count)]


SECTIONS = {run.__name__: run for run in (prefill, decode, rows, requests, rounds, kernels)}
