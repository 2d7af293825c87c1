"""The options of `serve` that belong to no one model."""

import json
import math
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from mlcspec.engine.setup.overrides import Validated
from mlcspec.errors import MlcspecError
from mlcspec.server.settings import Settings


def _listed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not value.lstrip().startswith("["):
        return value.replace(",", " ").split()
    try:
        return [str(item) for item in json.loads(value)]
    except ValueError:
        raise MlcspecError(
            f"""{value} is not JSON. Write it as '["a", "b"]' or as a,b."""
        ) from None


_Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]
_Lower = BeforeValidator(lambda text: text.lower() if isinstance(text, str) else text)


def _option(default: Any, description: str, metavar: str | None = None, **limits: Any) -> Any:
    return Field(default, description=description, title=metavar, **limits)


class ServerOptions(Validated):
    host: str = _option("127.0.0.1", "0.0.0.0 lets in other machines, with a key.")
    port: int = _option(8000, "0 takes a free one.", "N", ge=0, le=65535)
    api_key: tuple[str, ...] = _option(
        (),
        "Guards all but /health and the page. Repeat it to give each caller a key. "
        "Or set MLCSPEC_API_KEY, with a key on each line.",
        "KEY",
    )
    no_api_key: bool = _option(False, "Let other machines call with no key.")
    memory_gb: float | None = _option(
        None, "The memory that all of the models share. Default: what is free.", "GB", gt=0, lt=1e9
    )
    embedding_model: str | None = _option(None, "One more model, as in MLC-LLM.", "MODEL")
    embedding_model_lib: str | None = _option(None, "Its compiled library.", "FILE")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _Lower] = _option(
        "info", "debug, info, warning or error."
    )
    log_format: Annotated[Literal["text", "json"], _Lower] = _option(
        "text", "text, or json for one object on each line."
    )
    max_queue_size: int = _option(
        Settings.max_queue_size, "Answers waiting or running; more get a 429.", "N", ge=1
    )
    max_body_bytes: int = _option(
        Settings.max_body_bytes, "A larger request gets a 413.", "N", ge=1
    )
    allow_hosts: _Words = _option(
        (), "Names that it answers to besides localhost, as a proxy's.", "LIST"
    )
    allow_origins: _Words = _option(
        (), "Web origins that may call: a JSON list, or commas.", "LIST"
    )
    allow_methods: _Words = _option(("*",), "For those origins. Default: *.", "LIST")
    allow_headers: _Words = _option(("*",), "For those origins. Default: *.", "LIST")
    allow_credentials: bool = _option(False, "Let those origins send cookies.")
    enable_debug: bool = _option(False, "Add the /debug routes.")
    replicas: str | None = _option(
        None, "Run N engines on Ray; auto: one for each GPU or NUMA node.", "N|auto"
    )
    ray_address: str | None = _option(
        None, "Put them on this Ray cluster, not on a private one.", "HOST:PORT"
    )

    @property
    def memory_bytes(self) -> int | None:
        return math.ceil(self.memory_gb * 1e9) if self.memory_gb else None

    @field_validator("api_key", mode="before")
    @classmethod
    def _keys(cls, given: Any) -> list[str]:
        """Lines divide a text, since a key may hold spaces and commas, but no line end."""
        lines = re.split(r"\s*\n", given.strip()) if isinstance(given, str) else given
        keys = [key.strip() for key in lines]  # HTTP drops the space around a header's value
        if "" in keys:
            raise MlcspecError("--api-key is empty. Give a key, or leave it out to need none.")
        return keys

    @field_validator("replicas")
    @classmethod
    def _count(cls, text: str | None) -> str | None:
        if text is not None and not re.fullmatch("auto|[1-9][0-9]{0,5}", text):
            raise MlcspecError(f"--replicas is a count from 1, or auto, not {text!r}.")
        return text

    @field_validator("ray_address")
    @classmethod
    def _not_empty(cls, address: str | None) -> str | None:
        if address == "":
            raise MlcspecError(
                "--ray-address is empty. Give one, or leave it out for a private Ray."
            )
        return address
