"""A whole model on a block of rows that see one another, large enough for the widest tiles."""

import numpy as np
import pytest
from drafting import loop_of, tiny

from mlcspec.runtime.rows import Rows

CONTEXT, BLOCK = 5, 131


@pytest.mark.slow_on("opencl")
@pytest.mark.slow_on("vulkan")
def test_a_large_block_has_the_bits_of_its_rows_alone(device):
    with tiny(device=device, quantization="q4", mode="disable") as engine:
        model = loop_of(engine).target
    model.device.enter_thread(None)
    tokens = np.random.default_rng(0).integers(0, 256, CONTEXT + BLOCK).tolist()
    block = range(CONTEXT, len(tokens))

    def states(wanted, shared=CONTEXT + BLOCK):
        rows = Rows()
        place = rows.share(range(shared))
        for i in wanted:
            seen = (shared, range(shared, len(tokens))) if i in block else (i + 1,)
            rows.add(tokens[i], place, *seen, position=i, slot=i)
        return model.device.download(model.forward(rows))

    states(range(CONTEXT))
    together = states(block)
    assert np.isfinite(together).all()
    assert states(block, shared=CONTEXT).tobytes() == together.tobytes()  # as each row's branch
    for row in (0, 64, BLOCK - 1):  # the others' keys and values are in the cache by now
        assert states([block[row]]).tobytes() == together[row].tobytes()
