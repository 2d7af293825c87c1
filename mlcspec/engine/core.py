"""One loaded model and its draft: checks requests, and hands them to the loop's thread."""

import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from mlcspec.artifact.weights import WEIGHTS_NAME
from mlcspec.engine.devices.choice import first_working
from mlcspec.engine.encoding.assembly import assemble_encoder, plan_encoder
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.encoding.loop import PoolingRequest
from mlcspec.engine.loop import Loop
from mlcspec.engine.prefixes.folder import BlockFolder
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.engine.request import Request
from mlcspec.engine.setup.assembly import assemble
from mlcspec.engine.setup.limits import Limits, plan_limits
from mlcspec.engine.setup.model_files import ModelFiles
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.setup.pairing import foreign_tokenizer
from mlcspec.engine.sharing import Share
from mlcspec.engine.worker import Worker
from mlcspec.host.files import source_digest
from mlcspec.loaders.files.safetensors_file import map_tensors
from mlcspec.runtime.device import Device
from mlcspec.runtime.fingerprint import fingerprint
from mlcspec.runtime.pooling import Floats
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer


class EngineCore(Preprocessor):
    def __init__(self, options: EngineOptions, share: Share | None = None) -> None:
        self.options, share, template = options, share or Share(), options.conv_template
        folder = None
        if options.prefix_cache_dir:
            folder = BlockFolder(options.prefix_cache_dir, options.prefix_cache_gb)
        files = ModelFiles.convert(options)
        target, draft, self.speculative_mode = files.target, files.draft, files.speculative_mode
        self.draft_name = draft.name if draft else None

        self.folder, config = target.folder, target.config
        tokenizer = ChatTokenizer.open(target.folder, config, template)
        foreign = foreign_tokenizer(target, draft) if draft else None
        self._tower = target.tower
        self.vocab_size = config.spec.vocab_size or 0

        def start(device: Device, is_last: bool) -> tuple[Device, Path, Limits, Worker]:
            main, drafting = files.compiled(device)
            if config.spec.encoder:
                limits = plan_encoder(device, main, options, share)
                share.reserve(device, limits.memory_bytes)
                load = partial(assemble_encoder, device, main, options, limits, not is_last)
                return device, main.library, limits, Worker(load, share.turns(device))
            taps = drafting.config.spec.tapped_layers(config.spec) if drafting else ()
            models = [main, drafting] if drafting else [main]
            limits = plan_limits(device, models, len(taps), options, share)
            share.reserve(device, limits.memory_bytes)
            build = partial(assemble, device, main, drafting, tokenizer, options, limits, foreign)
            worker = Worker(partial(build, folder, not is_last, share=share), share.turns(device))
            return device, main.library, limits, worker

        kind = files.device_kind
        self.device, self.library, limits, self.worker = first_working(options.device, start, kind)
        self.fast_paths = self.worker.call(lambda loop: loop.target.library.fast_paths)
        self.max_requests, self.stats = limits.requests, self.worker.stats
        super().__init__(target.name, config, tokenizer, limits.context, options.media)

    @property
    def alive(self) -> bool:
        return self.worker.alive

    def fingerprint(self) -> str:
        """Equal for two engines that would write the same tokens."""
        weights, sampler = map_tensors(self.folder / WEIGHTS_NAME), source_digest("engine", "text")
        rest = self.tokenizer.stop_token_ids, sampler, self._tower and self._tower.fingerprint
        return fingerprint(self.device, self.library, self.fast_paths, weights, *rest)

    def submit(self, *requests: Request) -> None:
        """Those submitted together are a group, and groups take turns."""
        group, now = object(), time.perf_counter()
        for request in requests:
            request.group, request.submitted_at = group, now
        self.worker.submit(requests)

    def cancel(self, request: Request) -> None:
        self.worker.cancel(request)

    def pool(self, job: PoolingJob) -> Future[Floats]:
        """A row for each of its texts, of which it has some. Cancel the future to end the work."""
        request = PoolingRequest(job)
        self.worker.submit([request])
        return request.future

    def reset(self) -> None:
        if not self.config.spec.encoder:
            self.worker.call(Loop.forget_prefixes)
