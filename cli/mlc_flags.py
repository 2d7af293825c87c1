"""MLC-LLM's flags that have no work to do here. Each is accepted with a note, or refused."""

import inspect
from dataclasses import dataclass
from typing import Annotated

import typer

from mlcspec.errors import MlcspecError
from mlcspec.log import logger


@dataclass(frozen=True)
class UnusedFlag:
    flag: str
    reason: str
    harmless: tuple[str, ...] | None = None  # other values are refused; None: all are harmless
    is_switch: bool = False

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").replace("-", "_")

    def parameter(self) -> inspect.Parameter:
        kind, default = (bool, False) if self.is_switch else (str | None, None)
        annotation = Annotated[kind, typer.Option(self.flag, hidden=True)]  # type: ignore[valid-type]
        return inspect.Parameter(
            self.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def answer(self, value: str | bool | None) -> None:
        if not value:
            return
        if self.harmless is None:
            logger.info(f"{self.flag} has no effect here: {self.reason}.")
        elif str(value).lower() in self.harmless:
            logger.info(f"{self.flag} {value} has no effect here.")
        else:
            raise MlcspecError(f"{self.flag} {value} cannot be used: {self.reason}.")


_ONE_DEVICE = "running on several GPUs is not there yet. Leave the flag out to use one device"
_NO_WINDOW = (
    "a model attends as its config.json says, and overriding that is not there yet. "
    "Use --context-window-size to shorten the context"
)

UNUSED_FLAGS = {
    "convert_weight": [
        UnusedFlag("--device", "weights are converted on the CPU, into one layout for all devices"),
        UnusedFlag(
            "--source-format",
            "the files show their format",
        ),
    ],
    "gen_config": [
        UnusedFlag("--sliding-window-size", _NO_WINDOW, harmless=("-1",)),
        UnusedFlag("--attention-sink-size", _NO_WINDOW, harmless=("-1", "0")),
        UnusedFlag("--tensor-parallel-shards", _ONE_DEVICE, harmless=("1",)),
        UnusedFlag("--pipeline-parallel-stages", _ONE_DEVICE, harmless=("1",)),
        UnusedFlag("--disaggregation", _ONE_DEVICE, harmless=("0", "false")),
    ],
    "compile": [
        UnusedFlag("--model-type", "the config says what the model is"),
        UnusedFlag("--opt", "there is one set of kernels, and it is always optimized"),
        UnusedFlag("--system-lib-prefix", "it names static libraries, and this one is shared"),
        UnusedFlag("--enable-subgroups", "no kernel depends on subgroups", is_switch=True),
        UnusedFlag(
            "--host",
            "compiling for another operating system is not there yet. For another CPU, use --arch",
            harmless=("auto",),
        ),
    ],
    "serve": [
        UnusedFlag("--prefill-mode", "prompts are always read in chunks, alongside decoding"),
        UnusedFlag("--enable-tracing", "timings are in usage.extra and /metrics", is_switch=True),
    ],
}
