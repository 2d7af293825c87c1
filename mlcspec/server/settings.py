"""Who may call the server, and how much they may ask at once."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_keys: Sequence[str] = ()  # any one of them lets a caller in; with none, anyone may call
    max_queue_size: int = 1024  # answers waiting or running; a request asks for prompts x n
    max_body_bytes: int = 32 * 2**20  # a photo of the largest size fits, in base64
    allow_hosts: Sequence[str] = ()  # besides localhost and IP addresses; "*" is any
    allow_origins: Sequence[str] = ()
    allow_methods: Sequence[str] = ("*",)
    allow_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    enable_debug: bool = False
