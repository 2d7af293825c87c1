"""What the host tells a library's `sample` function, and what it gets back.

A draw chooses tokens from one row of logits. It is a row of DRAW_FIELDS words, some of which are
the bits of floats or places in `lists`.

1. Each edit is (column, bias, factor, penalty). The logit gains the bias, is divided by the factor
   if that leaves it positive and else multiplied, and loses the penalty. A draw has two lists, each
   of distinct columns: one that it may share, and its own, which overrules that.
2. A mask has a bit for each token that is allowed. Columns with negative ids never are.
3. These scores are cut. A token passes if fewer than TOP_K score higher (0: any number), if those
   hold less than TOP_P of the chance of all that pass top-k, and if it is within SPAN of the best.
4. The first token is the one that passes with the highest score + temperature * gumbel(key, id).
   Ties take the lower column. The other COUNT - 1 follow it in that order. They pass top-k, but not
   always the other cuts, since they are only a draft's further guesses.

At PLACE in `drawn`, each gets (id, log-softmax of its noisy score, row of the output matrix,
unedited logit), and NO_TOKEN fills a list that runs short. One more word has the unedited logit of
the column ASKED.

With no temperature, the softmax is over all allowed columns and those of NO_TOKEN. With one, it
may lack some that could not come first.
"""

SOURCE, PLACE, COUNT, ASKED, TEMPERATURE, KEY, _, TOP_K, TOP_P, SPAN = range(10)
MASK, MASK_WORDS, EDITS, EDIT_COUNT, OWN_EDITS, OWN_EDIT_COUNT = range(10, 16)
DRAW_FIELDS = 16
EDIT_FIELDS = 4
ID, LOGPROB, OUTPUT, LOGIT = range(4)
TOKEN_FIELDS = 4

MAX_SCORED = 64  # rows of logits, and draws, in one call. Their buffers are sized for so many
NO_SPAN = 1e30
LEAST_TEMPERATURE = 1e-20  # but for 0
