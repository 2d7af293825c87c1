"""A device that is very slightly wrong."""

import numpy as np

from mlcspec.runtime.model import Model

FORWARD = Model.forward


def flip_a_bit(states):
    states.view(np.int32)[-1, 5] ^= 1


def round_otherwise(states):
    states.view(np.int32)[:, 5] ^= 1


def spoil(monkeypatch, when, change=flip_a_bit):
    """Change the states of each pass that `when` accepts."""

    def forward(model, rows):
        hidden = FORWARD(model, rows)
        if not when(model, rows):
            return hidden
        change(values := model.queue.download(hidden))
        return model.device.upload(values)

    monkeypatch.setattr(Model, "forward", forward)
