"""Which replica a job should go to: the one that holds its prefix, unless that is much busier."""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from mlcspec.api.job import Job
from mlcspec.cluster.messages import RoutedRequest

BLOCK = 16  # tokens
TOKENS_AN_ANSWER = 64  # of prefix, which make up for one more answer to share the replica with
SWITCH = 0.5  # answers, for a replica that last ran another model: it may have to load this one
SLACK = 2  # answers. However long the prefix, a holder has at most twice the least load and these


@dataclass(frozen=True)
class ReplicaMetadata:
    fingerprint: str
    cache_tokens: int


class Affinity:
    """Knows what it has sent where, and takes a replica to forget the oldest of that first."""

    def __init__(self) -> None:
        self._held: dict[str, OrderedDict[int, None]] = {}  # by replica: blocks, oldest first
        self._latest_model: dict[str, str] = {}  # by replica
        self._placed: dict[RoutedRequest, str] = {}
        self._replicas: Mapping[str, ReplicaMetadata] = {}

    def rank(self, routed: RoutedRequest, replicas: Mapping[str, ReplicaMetadata]) -> list[str]:
        """Best first. The request counts against the first at once, so that a burst spreads."""
        self._placed.pop(routed, None)
        self._catch_up(replicas)
        # If none has the fingerprint, any replica will do: it starts over, or says why not.
        wanted = routed.writer.fingerprint if routed.writer else None
        matching = [name for name, each in replicas.items() if each.fingerprint == wanted]
        loads: Counter[str] = Counter()
        for other, name in self._placed.items():
            loads[name] += other.answers
        names, blocks = matching or list(replicas), _blocks(routed)
        least = min(loads[name] for name in names)

        def cost(name: str) -> tuple[float, ...]:
            held = BLOCK * len(list(takewhile(self._held[name].__contains__, blocks)))
            is_much_busier = loads[name] > 2 * least + SLACK
            work = loads[name] - held / TOKENS_AN_ANSWER
            work += SWITCH * (self._latest_model.get(name, routed.model) != routed.model)
            return name in routed.lost, is_much_busier, work, len(self._held[name])

        ranked = sorted(names, key=cost)
        self._placed[routed] = ranked[0]
        return ranked

    def place(self, routed: RoutedRequest, name: str) -> None:
        """Where it went in the end."""
        self._placed[routed] = name
        self._remember(name, _blocks(routed))
        self._latest_model[name] = routed.model

    def _catch_up(self, replicas: Mapping[str, ReplicaMetadata]) -> None:
        self._replicas = replicas
        self._held = {name: self._held.get(name, OrderedDict()) for name in replicas}
        self._latest_model = {k: v for k, v in self._latest_model.items() if k in replicas}
        for routed in [routed for routed in self._placed if not routed.is_open]:
            name = self._placed.pop(routed)
            if answer := routed.so_far.get(0):  # the next turn begins with it too
                self._remember(name, _blocks(routed, answer.token_ids))

    def _remember(self, name: str, blocks: Sequence[int]) -> None:
        if (held := self._held.get(name)) is None:
            return
        for block in reversed(blocks):  # so that a text is forgotten from its end
            held[block] = None
            held.move_to_end(block)
        while len(held) > self._replicas[name].cache_tokens // BLOCK:
            held.popitem(last=False)


def _blocks(routed: RoutedRequest, answer: Sequence[int] = ()) -> list[int]:
    """For each whole block, a hash of the model, the cache salt and the text up to its end."""
    if not isinstance(job := routed.job, Job):  # an encoder caches nothing
        return []
    tokens, salt = [*job.prompts[0], *answer], hash((routed.model, job.sampling.cache_salt))
    for span in routed.images:  # every picture has the same tokens
        tokens[span.start : span.stop] = span.keys
    pieces = (tokens[end - BLOCK : end] for end in range(BLOCK, len(tokens) + 1, BLOCK))
    return list(accumulate(pieces, lambda before, piece: hash((before, *piece)), initial=salt))[1:]
