"""The best tokens of each row of logits, with keyed noise, in one pass."""

from tvm import tirx

from mlcspec.artifact.layout import PADDING_ID
from mlcspec.artifact.library import MAX_RANKED, NO_TOKEN
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.vector import LANES, LOWEST, load, loop, splat, store
from mlcspec.compiler.formulas import gumbel
from mlcspec.compiler.tir import Expr, argument, bits_as, let, like, size, when


def rank() -> None:
    rows, columns, count = size("rows"), size("columns"), size("ranked")
    logits, ids = argument("logits", (rows, columns)), argument("ids", (columns,), "int32")
    noise = argument("noise", (rows, 3), "int32")
    out = argument("out", (rows, count, 2), "int32")

    def insert(score: Expr, token: Expr) -> None:
        # Entry 0 is a sentinel that beats everything. An equal score stays behind the earlier one.
        with loop(count) as i, when(score > load(best, [count - i])):
            at = count - i
            moves_up = let(score > load(best, [at - 1]))
            store(best, [at], tirx.Select(moves_up, load(best, [at - 1]), score))
            store(best_ids, [at], tirx.Select(moves_up, load(best_ids, [at - 1]), token))

    with v.parallel(rows) as row:
        temperature = let(bits_as(load(noise, [row, 0]), "float32"))
        keys = [splat(let(bits_as(load(noise, [row, j]), "uint32"))) for j in (1, 2)]
        best, best_ids = v.scratch(MAX_RANKED + 1), v.scratch(MAX_RANKED + 1, "int32")
        store(best, [0], splat(LOWEST, MAX_RANKED + 1))
        store(best, [0], splat(float("inf"), 1))
        store(best_ids, [0], splat(NO_TOKEN, MAX_RANKED + 1))
        scores, total, peak = v.scratch(LANES), v.scratch(LANES), v.scratch(1)
        store(total, [0], splat(0.0))
        store(peak, [0], splat(LOWEST, 1))

        with loop(columns // LANES) as block:
            tokens = let(load(ids, [block * LANES], LANES))
            plain = let(load(logits, [row, block * LANES], LANES))
            store(scores, [0], plain)
            with when(temperature > like(temperature, 0)):
                noises = gumbel(v.log, bits_as(tokens, "uint32"), *keys)
                store(scores, [0], v.fma(splat(temperature), noises, plain))
            counted = tokens > splat(PADDING_ID)
            score = let(tirx.Select(counted, load(scores, [0], LANES), splat(LOWEST)))

            # The peak is at least the last ranked score, so most blocks skip both updates.
            beats = tirx.Cast(f"int32x{LANES}", score > splat(load(best, [count])))
            with when(v.llvm("int32", "vector.reduce.or", beats) != 0):
                old_peak = let(load(peak, [0]))
                store(peak, [0], tirx.max(old_peak, v.lane_max(score)))
                shrink = v.exp(splat(old_peak - load(peak, [0])))
                store(total, [0], load(total, [0], LANES) * shrink)
                with loop(LANES) as lane:
                    token, own = let(load(ids, [block * LANES + lane])), let(load(scores, [lane]))
                    with when(tirx.all(token >= 0, own > load(best, [count]))):
                        insert(own, token)
            store(total, [0], load(total, [0], LANES) + v.exp(score - splat(load(peak, [0]))))

        log_total = v.log(v.lane_sum(load(total, [0], LANES)))
        with loop(count) as i:
            logprob = load(best, [i + 1]) - load(peak, [0]) - log_total
            store(out, [row, i, 0], load(best_ids, [i + 1]))
            store(out, [row, i, 1], bits_as(logprob, "int32"))
