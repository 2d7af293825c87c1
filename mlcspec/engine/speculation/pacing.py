"""When to rest from what pays, when to try again what does not, and how far to look ahead."""

from collections import defaultdict, deque
from statistics import median_low

from mlcspec.engine.request import Request
from mlcspec.engine.speculation.price import Price

# Shares of decoding time.
REST_SHARE = 0.005  # for plain rounds, without which the cost of one row would go stale
PROBE_SHARES = 0.001, 0.01  # for a draft model that seems not to pay: the least, and the most
ALLOWANCE = 0.002  # for each drafter's work on the host, beyond what its drafts save
_STAKE = 0.04  # of what such a draft might save, staked on probes
_LEAST_STREAK = 8
_MOST_SAVED = 2.0  # credit that is kept, or a busy hour's would go in one burst
_FULL_ACCOUNT = 0.5  # a drafter's. It would spend more on the next text, which may defy it
_MOST_OWED = 0.2  # or one stall would silence a drafter for long
_USUAL_ANSWER = 128


class Pacing:
    def __init__(self, price: Price) -> None:
        self._price = price
        self._streak = 0  # rounds since one without draft tokens
        self._probe_credit = 0.0
        self._accounts: defaultdict[object, float] = defaultdict(lambda: _FULL_ACCOUNT)
        self._lengths = deque([16, _USUAL_ANSWER, 2 * _USUAL_ANSWER], maxlen=7)  # of late answers

    @property
    def resting(self) -> bool:
        price = self._price
        streak = max(_LEAST_STREAK, (1 - 1 / price.speed_up) / REST_SHARE)
        return self._streak >= streak and price.rows == price.decoding

    def end_round(self, drafted: bool) -> None:
        self._streak = self._streak + 1 if drafted else 0

    def affords(self, drafter: object) -> bool:
        """Call once a round. A drafter in debt sits out until its allowance has paid that off."""
        self.settle(drafter, ALLOWANCE * self._price.plain_round)
        return self._accounts[drafter] > 0

    def settle(self, drafter: object, time_saved: float) -> None:
        balance = self._accounts[drafter] + time_saved
        self._accounts[drafter] = min(max(balance, -_MOST_OWED), _FULL_ACCOUNT)

    def grants_probe(self, request: Request, cost: float, hope: float) -> bool:
        """Call once in each round in which the draft model does not pay.

        `cost` is the least that a probe takes. `hope` is the time that the draft would save on each
        token, if it proved good.
        """
        least, most = PROBE_SHARES
        share = min(max(_STAKE * hope * self._price.plain, least), most)
        self._probe_credit += share * self._price.plain_round
        # A long catch-up that even a good draft would not repay has nothing to teach.
        if cost > min(self._probe_credit, max(_MOST_SAVED, hope * self.horizon(request))):
            return False
        self._probe_credit = min(self._probe_credit, cost + _MOST_SAVED)
        return True

    def settle_probe(self, time_saved: float) -> None:
        """A probe that is right pays for the next, so a good draft is soon taken up again."""
        self._probe_credit += time_saved

    def horizon(self, request: Request) -> int:
        """The tokens likely to come yet, going by earlier answers that got this far."""
        so_far = request.generated
        longer = [length for length in self._lengths if length > so_far]
        return min(request.remaining, max(median_low(longer or [0]) - so_far, so_far))

    def learn(self, request: Request) -> None:
        # An answer that met its limit says little of where the next will stop by itself.
        self._lengths.append(max(request.generated, 0 if request.remaining else _USUAL_ANSWER))
