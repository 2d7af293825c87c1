"""Helpers shared by the test suites."""

import zlib
from pathlib import Path

VECTORS = Path(__file__).parent / "data" / "vectors"
ENCODERS = VECTORS.parent / "encoders"
TOWERS = VECTORS.parent / "towers"


def edit_library(library, old, new, output):
    """A copy in which `old` is replaced by as many bytes, and whose checksum is right."""
    data = library.read_bytes()
    assert old in data and len(old) == len(new)
    body = data[:-20].replace(old, new)
    start = version if (version := int.from_bytes(data[-12:-8], "little")) > 2 else 0
    output.write_bytes(body + zlib.crc32(body, start).to_bytes(4, "little") + data[-16:])
    return output


def reply_tokens(tokenizer, text):
    """Its tokens as a model would write them, without the BOS that a prompt gets."""
    return tokenizer.encode(text)[len(tokenizer.encode("")) :]
