"""How the host directs a recurrent layer.

A layer has float32 `states` [count, value heads, words] and `records` [count, value heads, words].
A state is all that the layer remembers of a text. A record is what one row brought to it, so that
the row can be taken in again with no matmul. Neither is read before it is written.

A pass is given `walks` [W, 2], each the first and the count of some `steps` [S, STEP_FIELDS]. Walks
run side by side, so none may touch what another writes. A walk carries one state, and each step:

1. replaces it with states[LOAD], or with the state of no text if that is EMPTY. The first must.
2. takes in ROW, gives that row its output, and keeps its inputs in records[RECORD]. With no row,
   it takes in records[RECORD].
3. copies it to states[STORE].

A field that is NONE does nothing. Every row needs a step, and may have several.
"""

LOAD, ROW, RECORD, STORE = range(4)
STEP_FIELDS = 4
NONE, EMPTY = -1, -2


def recurrent_shapes(key_dim: int, value_dim: int, taps: int) -> tuple[int, int]:
    """A value head's words in a state, and in a record.

    A state is the matrix, then the convolution's earlier inputs. A record is its input, then the
    two gates, in a cache line of their own.
    """
    channels = 2 * key_dim + value_dim
    return key_dim * value_dim + (taps - 1) * channels, channels + 16
