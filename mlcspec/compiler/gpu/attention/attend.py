"""The kernel that reads the cache, in the tiling that suits the launch."""

from tvm import tirx

from mlcspec.compiler.gpu.attention.plan import AttendArguments, launch_workers
from mlcspec.compiler.gpu.attention.scalar import ScalarAttention
from mlcspec.compiler.gpu.attention.split_kv import SplitKv
from mlcspec.compiler.gpu.attention.tensor_cores import TensorCoreAttention
from mlcspec.compiler.gpu.simt import scalar
from mlcspec.compiler.tir import when


def attend(plan: SplitKv) -> None:
    """(*AttendArguments, fast)"""
    given, dialect = AttendArguments(plan), plan.dialect
    fast = scalar("fast") * int(dialect.has_tensor_cores)
    with when(fast < 1), launch_workers(plan, plan.tiling(False, False), given) as worker:
        dialect.limit_registers(worker.tiling.threads, 256)
        plain = ScalarAttention(worker)
        with worker.each_work() as work:
            plain.run(work)
    for split in (True, False) if dialect.has_tensor_cores else ():
        tiling, parts = plan.tiling(True, split), plan.shape.cache_dim // plan.value_dim
        suits = given.rows <= plan.split_rows if split else given.rows > plan.split_rows
        with when(tirx.all(fast > 0, suits)), launch_workers(plan, tiling, given, parts) as worker:
            dialect.limit_registers(tiling.threads, 256)
            attention = TensorCoreAttention(worker)
            with worker.each_work() as work:
                attention.run(work)
