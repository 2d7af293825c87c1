"""The graphs of draft heads. Their layers are the target's: only the way in and out differs."""

from tvm import relax

from mlcspec.artifact.layout import TILE, padded
from mlcspec.compiler import formulas
from mlcspec.compiler.blocks import DecoderLayers
from mlcspec.compiler.graph import Graph
from mlcspec.compiler.ops import Value, shape_of
from mlcspec.compiler.parameters import floats, indices
from mlcspec.compiler.tir import size
from mlcspec.spec.block_draft import BlockDraft, Transition
from mlcspec.spec.model import Eagle


class EagleGraph(Graph):
    """A row joins a token's embedding to the state before it."""

    @property
    def eagle(self) -> Eagle:
        assert self.spec.eagle
        return self.spec.eagle

    @property
    def state_width(self) -> int:
        return self.width

    def _forward(self) -> None:
        self._read()
        rows, width = size("rows"), self.state_width
        x, blocks = floats("x", rows, width), DecoderLayers(self.ops, self.weights, rows)
        states, picks = floats("states", size("sources"), width), indices("picks", rows)
        with self._function("forward", x, states, picks, *blocks.batch, caches=blocks.caches):
            x = self._first_layer(blocks, x, self.ops.take(states, picks))
            for layer in range(1, len(self.spec.layers)):
                x = blocks.layer(layer, x)
            self._return(self._normed(x, "final_norm") if self.eagle.feed_back_normed else x)

    def _read(self) -> None:
        count = self.eagle.feature_count if self.spec.method.taps == "layers" else 1
        features = floats("features", size("slots"), count * padded(self.eagle.target_hidden_size))
        slots = indices("slots", size("rows"))
        with self._function("read", features, slots):
            self._return(self._fused(self.ops.take(features, slots)))

    def _fused(self, features: Value) -> Value:
        return features

    def _first_layer(self, blocks: DecoderLayers, x: Value, state: Value) -> Value:
        joined, bias = self.ops.join(self._entered(x), state), self.weights.vector("fc_bias")
        return blocks.layer(0, self.ops.linear(joined, self.weights.matrix("fc"), bias=bias))


class Eagle3Graph(EagleGraph):
    def _forward(self) -> None:
        super()._forward()
        if self.spec.norms_to_score and not self.outputs:
            hidden = floats("hidden", size("rows"), self.width)
            with self._function("finish", hidden):
                self._return(self._normed(hidden, "final_norm"))

    def _fused(self, features: Value) -> Value:
        true_size = self.eagle.feature_count * self.eagle.target_hidden_size
        norm = self.weights.norm("fc_norm", true_size) if self.eagle.norm_before_fc else None
        if self.eagle.norm_each_feature:
            features = self._each_normed(features)
        return self.ops.linear(features, self.weights.matrix("fc"), norm=norm)

    def _each_normed(self, features: Value) -> Value:
        ops, true_size = self.ops, self.eagle.target_hidden_size
        width, count = padded(true_size), self.eagle.feature_count
        norms = (self.weights.norm(f"fc_norm.{index}", true_size) for index in range(count))
        return ops.join(
            *(ops.norm(ops.columns(features, i * width, width), n) for i, n in enumerate(norms))
        )

    def _first_layer(self, blocks: DecoderLayers, x: Value, state: Value) -> Value:
        normed = self._normed(state, "hidden_norm")
        joined = self.ops.join(self._normed(x, "layers.0.attention_norm"), normed)
        return blocks.layer(0, normed if self.eagle.norm_before_residual else state, joined)


class MtpGraph(EagleGraph):
    def _first_layer(self, blocks: DecoderLayers, x: Value, state: Value) -> Value:
        x, state = self._normed(x, "embedding_norm"), self._normed(state, "hidden_norm")
        return super()._first_layer(blocks, x, state)


class AssistantGraph(EagleGraph):
    @property
    def state_width(self) -> int:
        return padded(self.eagle.target_hidden_size)

    def _forward(self) -> None:
        super()._forward()
        hidden = floats("hidden", size("rows"), self.width)
        with self._function("feed_back", hidden):
            self._return(self.ops.linear(hidden, self.weights.matrix("feed_back")))
        if self.eagle.clusters:
            self._project("project_clusters", "clusters")


class MedusaGraph(Graph):
    def _forward(self) -> None:
        assert self.spec.medusa
        features, weights = floats("features", size("slots"), self.width), self.weights
        slots = indices("slots", size("rows"))
        with self._function("forward", features, slots):
            states = [self.ops.take(features, slots)] * self.spec.medusa.heads
            for head, state in enumerate(states):
                for layer in range(self.spec.medusa.layers):
                    name = f"heads.{head}.{layer}"
                    bias = weights.vector(f"{name}_bias")
                    y = self.ops.linear(state, weights.matrix(name), bias=bias)
                    states[head] = state = self.ops.pointwise(formulas.add_silu, state, y)
            self._return(relax.Tuple(states))


class BlockGraph(Graph):
    """The context takes each layer only as far as its cache, and a block takes all of it."""

    @property
    def block(self) -> BlockDraft:
        assert self.spec.block
        return self.spec.block

    def _add_functions(self) -> None:
        self.max_out_tiles = padded(self.spec.draft_vocab_size or self.spec.vocab_size or 0) // TILE
        super()._add_functions()
        if transition := self.block.transition:
            self._transition(transition)
        if self.block.confidence != "none":
            self._confidence()
        if self.block.has_steps and not self.block.own_embedding:
            self._follow()
        if self.block.has_steps and not self.block.own_output:
            self._sample()

    def _forward(self) -> None:
        self._read()
        ops, rows = self.ops, size("rows")
        x, scale = floats("x", rows, self.width), floats("scale", self.width)
        # A row of zeros and one of ones, and which of them says whether each row is a mask.
        masks = (floats("flags", 2, self.width), indices("is_mask", rows)) * self.block.own_mask
        blocks = DecoderLayers(ops, self.weights, rows)
        with self._function("forward", x, scale, *masks, *blocks.batch, caches=blocks.caches):
            if masks:
                own = self.weights.vector("mask_embedding")
                x = ops.pointwise(formulas.select, ops.take(*masks), own, x)
            x = ops.pointwise(formulas.multiply, x, scale)
            for layer in range(len(self.spec.layers)):
                x = blocks.layer(layer, x)
            self._return(self._normed(x, "final_norm"))

    def _read(self) -> None:
        ops, rows, count = self.ops, size("rows"), len(self.block.feature_layers)
        features, slots = (
            floats("features", size("slots"), count * self.width),
            indices("slots", rows),
        )
        blocks = DecoderLayers(ops, self.weights, rows)
        with self._function("read", features, slots, *blocks.batch, caches=blocks.caches):
            context = ops.linear(ops.take(features, slots), self.weights.matrix("fc"))
            context = self._normed(context, "hidden_norm")
            for layer in range(len(self.spec.layers)):
                blocks.mix(layer, context, context)
            self._return(context)

    def _transition(self, transition: Transition) -> None:
        ops, weights, width = self.ops, self.weights, TILE * self.max_out_tiles
        logits, step = floats("logits", size("all_scored"), width), self._step_inputs()
        (hidden, picks, tokens), scored = step, indices("scored", shape_of(step[1])[0])
        with self._function("transition", logits, scored, *step):
            before = ops.embed(tokens, weights.matrix("predecessor_embedding"))
            if transition.candidates:
                gate = ops.linear(ops.take(hidden, picks), weights.matrix("selector"))
                before = ops.pointwise(formulas.multiply, before, gate)
            unbiased = ops.take(logits, scored)
            self._return(ops.linear(before, weights.matrix("successors"), residual=unbiased))
        if transition.candidates:
            logits, drawn = (
                floats("logits", rows := size("scored"), width),
                indices("drawn", size("words")),
            )
            least = indices("least", rows)
            with self._function("keep_best", logits, drawn, least, weighted=False):
                self._return(ops.keep_best(logits, drawn, least))

    def _confidence(self) -> None:
        ops, weights, step = self.ops, self.weights, self._step_inputs()
        with self._function("confidence", *step):
            (hidden, picks, tokens), of_token = step, None
            if "predecessor_confidence" in weights:
                before = ops.embed(tokens, weights.matrix("predecessor_embedding"))
                of_token = ops.linear(before, weights.matrix("predecessor_confidence"))
            matrix, bias = weights.matrix("confidence"), weights.vector("confidence_bias")
            self._return(ops.linear(ops.take(hidden, picks), matrix, bias=bias, residual=of_token))

    def _step_inputs(self) -> tuple[Value, Value, Value]:
        """The blocks' states, the rows of them that guess next, and the tokens before those."""
        rows, hidden = size("scored"), floats("hidden", size("sources"), self.width)
        return hidden, indices("picks", rows), indices("tokens", rows)
