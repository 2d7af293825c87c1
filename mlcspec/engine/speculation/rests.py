"""Why the budget leaves a draft model idle. Otherwise it would look as if it had never loaded."""

from mlcspec.log import logger


class RestLog:
    """It gives each reason once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def seldom_right(self, hit_rate: float, needed: float) -> None:
        self._give(
            "hit rate",
            f"its first guess seems to be right {hit_rate:.0%} of the time, and at its cost on "
            f"this device it takes {needed:.0%} to save time",
        )

    def too_slow(self, passes: float) -> None:
        self._give(
            "cost",
            f"drafting a token and verifying it take {passes:.2f} times as long as decoding one, "
            "so even a perfect draft would not save time on this device",
        )

    def crowded(self, requests: int) -> None:
        self._give(
            "batch",
            f"with {requests} requests decoding together, the device has too little time to spare",
        )

    def short_answer(self, passes: float, tokens: int) -> None:
        self._give(
            "prefill",
            f"reading this prompt would take it as long as decoding {passes:.0f} tokens, which the "
            f"{tokens} or so that are still to come would not repay",
        )

    def _give(self, kind: str, reason: str) -> None:
        if kind not in self._given:
            self._given.add(kind)
            logger.info(f"The draft is resting: {reason}. It resumes whenever it would pay.")
