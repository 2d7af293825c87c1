"""The one loop: schedule, draft, run the target once, and commit what it agrees with."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlcspec.engine.batch import Batch, SeeingBatch
from mlcspec.engine.drafters.base import Drafter
from mlcspec.engine.image_encoder import ImageEncoder
from mlcspec.engine.prefixes.disk_cache import DiskPrefixCache
from mlcspec.engine.request import Request
from mlcspec.engine.scheduler import Scheduler
from mlcspec.engine.scores import Scored, Scores
from mlcspec.engine.speculation.acceptance import AcceptanceWarning
from mlcspec.engine.speculation.policy import Policy
from mlcspec.engine.speculation.tree import Node, root_of
from mlcspec.engine.stats import Stats
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model


class Loop:
    def __init__(
        self,
        target: Model,
        columns: Columns,
        scheduler: Scheduler,
        drafters: Sequence[Drafter],
        policy: Policy,
        disk_cache: DiskPrefixCache | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self.target, self.columns, self.scheduler = target, columns, scheduler
        self.drafters, self.policy, self.slots = drafters, policy, scheduler.slots
        self.stats = Stats(kv_capacity=self.slots.capacity)
        self._disk_cache, self.images, self._warning = disk_cache, images, AcceptanceWarning()

    def step(self) -> None:
        """One round. Every decoding request gains at least a token: plain is an empty draft."""
        self.scheduler.allot()
        if not (plan := self.scheduler.plan(self._unready())):
            return self.update_levels()
        started = time.perf_counter()
        decoding = [request for request in plan if request.decoding]
        roots = {r: root_of(r) for r, count in plan.items() if r.computed + count == len(r.tokens)}
        nodes = self._draft([roots[request] for request in decoding], sum(plan.values()))
        drafted = time.perf_counter()

        rows = sum(plan.values()) + len(nodes)
        with self.policy.verifying(rows, decode_only=len(decoding) == len(plan)):
            scores = self._run(plan, roots, nodes)
        verified = time.perf_counter()

        prefilled = sum(plan.values()) - len(decoding)
        for request, count in plan.items():
            root = roots.get(request)
            if prefilled and not request.generated:
                request.usage.prefill_s += verified - started
            try:
                self._advance(request, count, root, scores)
            except BaseException as error:  # sys.exit() in a processor and Rust's panics too
                request.flush()  # the tokens before it, which plain decoding would have sent
                ordinary = error if isinstance(error, Exception) else None
                request.fail(ordinary or MlcspecError(f"The request was ended by {error!r}."))
            if root and root.children:
                self.slots.release([n.slot for n in root.descendants() if n.slot is not None])
        self.target.caches.hybrid.settle()
        if self._disk_cache:
            self._disk_cache.save(plan, verified - started)
        for request in plan:
            if request.done:
                self._retire(request)

        stats = self.stats
        stats.prefill_tokens += prefilled
        stats.prefill_s += (verified - drafted) * prefilled / rows
        stats.verify_s += (verified - drafted) * (1 - prefilled / rows)
        if decoding:
            stats.draft_size = len(nodes)
            stats.draft_s += drafted - started
            stats.commit_s += time.perf_counter() - verified
        self.update_levels()
        for request in plan:
            request.flush()
            if request.done:  # its receiver may have gone just now
                self.scheduler.remove(request)

    def forget_prefixes(self) -> None:
        """And what drafters keep of earlier texts, which could tell as much."""
        self.slots.forget_prefixes()
        for drafter in self.drafters:
            drafter.forget()
        if self.images:
            self.images.forget()
        self.update_levels()

    def update_levels(self) -> None:
        stats, scheduler = self.stats, self.scheduler
        stats.waiting, stats.running = len(scheduler.waiting), len(scheduler.running)
        stats.kv_in_use, stats.kv_cached = self.slots.in_use, self.slots.cached
        stats.preemptions = scheduler.preemptions

    def _unready(self) -> list[Request]:
        """Works on prefixes from disk and on pictures. Returns those that still wait for either."""
        running = self.scheduler.running
        unready = self._disk_cache.restore(running) if self._disk_cache else []
        if self.images:
            unready += self.images.prepare(r for r in running if r not in unready)
            for request in (request for request in unready if request.done):
                self.scheduler.remove(request)
        return unready

    def _draft(self, roots: list[Node], rows: int) -> list[Node]:
        """The nodes to verify, each with a slot."""
        self.policy.begin_round(len(roots), rows, [len(root.request.tokens) for root in roots])
        if not self.drafters:
            return []
        roots = [root for root in roots if root.request.sampling.speculative and root.can_grow]
        if not roots or rows >= self.scheduler.max_rows:
            return []
        for drafter in self.drafters:
            with self._dropping_on_failure(drafter):
                self.policy.run_drafter(drafter, roots)
        room = min(self.scheduler.max_rows - rows, self.slots.hybrid.max_draft_tokens)
        nodes = []
        for node in self.policy.select(roots)[:room]:
            if self.scheduler.outgrows_short_rope(node.request, node.depth):
                continue
            if node.slot is None and self.slots.available:
                node.slot = self.slots.take()
            if node.slot is not None:  # so has its parent, which came earlier
                nodes.append(node)
        return nodes

    @contextmanager
    def _dropping_on_failure(self, drafter: Drafter) -> Iterator[None]:
        """No answer needs a drafter. If the device has failed, the target's next pass says so."""
        try:
            yield
        except BaseException as error:  # Rust's panics too
            self.drafters = [other for other in self.drafters if other is not drafter]
            logger.debug("A drafter has failed.", exc_info=True)
            logger.warning(
                f"Going on without the drafter {type(drafter).__name__}, which failed with "
                f"{error!r}. Answers are unaffected. That is a bug in mlcspec: please report it."
            )

    def _run(
        self, plan: dict[Request, int], roots: dict[Request, Node], nodes: list[Node]
    ) -> Scores:
        batch = SeeingBatch(self.images.vision) if self.images else Batch()
        scored: dict[Scored, int] = {}
        for request, count in plan.items():
            root, start = roots.get(request), request.computed
            for position in range(start, start + count - bool(root)):
                row = batch.add_token(request, position)
                if position >= request.first_scored:
                    scored[request, position] = row
            if root:
                scored[root] = batch.add_token(request, start + count - 1)
        for node in nodes:  # a guess that a grammar forbids needs no row
            if node.parent in scored and node.is_allowed():
                scored[node] = batch.add_node(node)
        return Scores(self.target, self.columns, batch, scored)

    def _advance(self, request: Request, count: int, root: Node | None, scores: Scores) -> None:
        was_decoding, start, before = request.decoding, request.computed, request.generated
        request.computed += count
        if not was_decoding:
            self.slots.publish(request, start)
            end = min(request.computed, len(request.tokens) - 1)
            for position in range(request.first_scored, end):
                request.score_prompt(position, scores.of_prompt(request, position))
        if root is None:
            return
        if not request.max_tokens:
            request.score_prompt(request.computed - 1, scores.logits(root))
            return request.finish("length")
        last = self._accept(root, scores)
        if before:  # also the pass that ends a recomputation
            stats = self.stats
            request.usage.verify_rounds += 1
            stats.verify_rounds += 1
            stats.decode_tokens += request.generated - before
            if root.children:
                self._count_drafts([node for node in root.descendants() if node in scores], last)

    def _accept(self, node: Node, scores: Scores) -> Node:
        """Take the target's token; while a verified child holds it, step there and repeat."""
        request = node.request
        while not request.done:
            token, logits, logprob = scores.after(node)
            self.policy.observe(node, token)
            self._warning.observe(node, token)
            child = node.children.get(token)
            if child is None or child not in scores:
                request.commit(token, None, logits, logprob)
                break
            request.commit(token, child.source, logits, logprob)
            assert child.slot is not None
            request.slots.append(child.slot)  # no KV moves
            request.computed += 1
            node, child.slot = child, None
        return node

    def _count_drafts(self, verified: list[Node], last_accepted: Node) -> None:
        usage, stats = last_accepted.request.usage, self.stats
        usage.drafted_tokens += len(verified)
        if predicted := {node for node in verified if "prediction" in node.evidence}:
            accepted = len(predicted.intersection(last_accepted.path()))
            usage.accepted_prediction_tokens += accepted
            usage.rejected_prediction_tokens += len(predicted) - accepted
        for depth in range(1, verified[-1].depth + 1 if verified else 0):
            stats.drafted_at_depth[depth] += 1
            if depth <= last_accepted.depth:
                stats.accepted_at_depth[depth] += 1

    def _retire(self, request: Request) -> None:
        self.scheduler.remove(request)
        if request.sampling.speculative and request.generated:
            self.policy.learn(request)
            for drafter in self.drafters:
                with self._dropping_on_failure(drafter):
                    drafter.learn(request)
        self.stats.count_finished(request.usage)
