"""Where a function's activations live."""

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import relax


def plan_memory() -> Any:
    passes = relax.transform
    planning = [passes.RemovePurityChecking(), passes.StaticPlanBlockMemory()]
    sharing = [passes.function_pass(_share_views, opt_level=0), passes.CanonicalizeBindings()]
    return tvm.transform.Sequential([*planning, *sharing])


def _share_views(function: Any, module: Any, context: Any) -> Any:
    """Layers see the same few buffers in the same few shapes, so each view is made only once.

    Making and freeing them all took the calling thread a tenth of a small model's pass.
    """
    view, made = tvm.ir.Op.get("relax.memory.alloc_tensor"), defaultdict[Any, list[Any]](list)

    def shared(binding: Any) -> Any:
        call = binding.value
        if not (isinstance(call, relax.Call) and call.op.same_as(view)):
            return binding
        for earlier in made[call.args[0]]:
            if tvm_ffi.structural_equal(earlier.value, call):
                return relax.VarBinding(binding.var, earlier.var)
        made[call.args[0]].append(binding)
        return binding

    blocks = [relax.BindingBlock([*map(shared, block.bindings)]) for block in function.body.blocks]
    body = relax.SeqExpr(blocks, function.body.body)
    return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
