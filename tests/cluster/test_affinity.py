from collections import Counter

from image_files import plain

from mlcspec.api.job import Job
from mlcspec.cluster.affinity import Affinity, ReplicaMetadata
from mlcspec.cluster.messages import Admission, RoutedRequest
from mlcspec.engine.types import Output, Sampling
from mlcspec.vision.picture import Picture
from mlcspec.vision.tokens import ImageSpan

TWINS = {"a": ReplicaMetadata("same", 4096), "b": ReplicaMetadata("same", 4096)}


def text(topic, length):
    return [topic * 10_000 + position for position in range(length)]


class Pool:
    def __init__(self, replicas=TWINS):
        self.affinity, self.replicas = Affinity(), replicas

    def start(self, prompt, n=1, salt="", model="m", **fields):
        job = Job([prompt], Sampling(cache_salt=salt), n)
        self.routed = RoutedRequest(model, job, "", 1, **fields)
        name = self.affinity.rank(self.routed, self.replicas)[0]
        self.affinity.place(self.routed, name)
        return name

    def ask(self, prompt, answer=(), **fields):
        name = self.start(prompt, **fields)
        self.routed.so_far[0], self.routed.is_open = Output(token_ids=list(answer)), False
        return name


def test_conversations_spread_and_each_returns_to_its_replica():
    pool, system = Pool(), text(9, 10)
    homes = [pool.ask(system + text(topic, 100)) for topic in range(6)]
    assert Counter(homes) == {"a": 3, "b": 3}
    for topic in (3, 2, 2, 5, 0, 1, 4):
        assert pool.ask(system + text(topic, 200)) == homes[topic]


def test_a_prefix_draws_only_its_own_caller():
    pool = Pool()
    first = pool.ask(text(1, 300), salt="first")
    second = pool.ask(text(1, 300), salt="second")
    assert first != second
    assert [pool.ask(text(1, 400), salt=salt) for salt in ("second", "first")] == [second, first]


def test_a_picture_draws_only_requests_that_have_it():
    pool, spans = Pool(), [(ImageSpan(8, 16, 16, Picture.read(plain(c))),) for c in ("red", "blue")]
    homes = [pool.ask(text(1, 300), images=images) for images in spans]
    assert homes[0] != homes[1]
    assert [pool.ask(text(1, 400), images=images) for images in spans[::-1]] == homes[::-1]


def test_the_answer_is_part_of_the_prefix():
    pool = Pool()
    home = pool.ask(text(1, 5), answer=text(2, 300))
    assert pool.start(text(1, 5) + text(2, 300) + [7]) == home


def test_a_holder_that_is_much_busier_is_passed_over():
    pool = Pool()
    home = pool.ask(text(1, 2000))
    assert [pool.start(text(1, 2000)) == home for _ in range(4)] == [True, True, True, False]


def test_a_short_shared_opening_leaves_no_replica_idle():
    pool = Pool()
    assert {pool.start(text(9, 40) + text(topic, 20)) for topic in range(2)} == {"a", "b"}


def test_a_burst_spreads_before_any_of_it_has_arrived():
    affinity = Affinity()
    burst = [RoutedRequest("m", Job([[1]], Sampling()), "", 1) for _ in range(8)]
    assert Counter(affinity.rank(routed, TWINS)[0] for routed in burst) == {"a": 4, "b": 4}


def test_load_counts_answers():
    pool = Pool()
    busy = pool.start([1], n=4)
    assert busy not in [pool.start([1]) for _ in range(4)]


def test_a_prefix_is_forgotten_as_its_replica_would_forget_it():
    pool = Pool({"a": ReplicaMetadata("same", 256)})
    pool.ask(text(1, 256))
    pool.ask(text(2, 256))
    pool.replicas = pool.replicas | {"b": ReplicaMetadata("same", 256)}
    assert (pool.ask(text(2, 256)), pool.ask(text(1, 256))) == ("a", "b")


def test_a_resumed_job_goes_to_a_living_twin_however_busy():
    pool = Pool(TWINS | {"c": ReplicaMetadata("other", 4096)})
    twin = Admission("a", "same", 99)
    assert [pool.start([1], n=9, writer=twin, lost=["a"]) for _ in range(2)] == ["b", "b"]
    assert pool.start([1], writer=Admission("d", "extinct", 99)) in pool.replicas


def test_a_model_returns_to_the_replica_that_ran_it_while_that_is_free():
    pool = Pool()
    homes = {model: pool.ask(text(1, 100), model=model) for model in ("one", "two")}
    assert homes["one"] != homes["two"]
    for topic, model in enumerate(["two", "two", "one", "one", "two"], 2):
        assert pool.ask(text(topic, 100), model=model) == homes[model]
    assert {pool.start(text(topic, 100), model="one") for topic in (8, 9)} == {"a", "b"}
