"""Split-KV attention over slots listed in logical order.

A query is one head of one row. What it sees is cut into blocks by position, and block b belongs to
split b mod `splits`. A split is one running softmax over its blocks, and the splits are folded from
the first to the last. A masked position weighs exactly 0, and leaves every sum as it was. So a
query's bits do not depend on the queries that share its loads, nor on where the folding is done.

    plan.py          once for a pass: which rows share their loads, and the list of work
    write.py         norms, RoPE and the cache
    attend.py        tiles of queries, by scalar.py on any GPU or by tensor_cores.py from sm_80
    merge.py         folds what is left to fold, and finishes the rows
"""
