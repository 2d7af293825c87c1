"""A device that is very slightly wrong."""

import numpy as np

from mlcspec.runtime.model import Model

FORWARD = Model.forward


def spoil(monkeypatch, when):
    """Flip the lowest bit of one value in the last row of each pass that `when` accepts."""

    def forward(model, rows):
        hidden = FORWARD(model, rows)
        if not when(model, rows):
            return hidden
        values = model.device.download(hidden)
        values.view(np.int32)[-1, 5] ^= 1
        return model.device.upload(values)

    monkeypatch.setattr(Model, "forward", forward)
