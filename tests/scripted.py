"""The tiny target with a family's tokens and template, made to say what a test dictates."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

from mlcspec import Engine
from support import VECTORS, reply_tokens
from tool_models import FAMILIES

_INFILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>")
_END = "<|end|>"


def _checkpoint(folder, family):
    capabilities = FAMILIES.get(family, family)
    shutil.copytree(VECTORS / "target", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 2048}
    files = replace(capabilities, special=capabilities.special + _INFILL).files()
    for name, text in (files | {"config.json": json.dumps(config)}).items():
        (folder / name).write_text(text)
    return folder


class Script:
    """Replaces an engine's `core.sampling`, so that every answer wants to be the text given.

    A grammar can still overrule it. The text is also the prediction, so speculation commits
    several tokens at a time.
    """

    def __init__(self, core):
        self.prompts = []  # as the model saw them, with their special tokens
        self._tokenizer, self._sampling, self._tokens = core.tokenizer, core.sampling, []

    def say(self, text):
        self._tokens = reply_tokens(self._tokenizer, text + _END)

    def __call__(self, **fields):
        wanted, starts = self._tokens, []

        def prefer(token_ids, logits):
            if not starts:
                starts.append(len(token_ids))
                self.prompts.append(self._tokenizer.decode(token_ids, skip_special_tokens=False))
            logits[wanted[min(len(token_ids) - starts[0], len(wanted) - 1)]] += 1000
            return logits

        forced = {"temperature": 0, "prediction": fields.get("prediction") or wanted}
        return self._sampling(**{"logits_processor": [prefer]} | fields | forced)


@contextmanager
def scripted_engine(folder, family="qwen3"):
    options = {"quantization": "q0f32", "overrides": "threads=1;spec_draft_length=7"}
    with Engine(_checkpoint(folder, family), "cpu", **options) as engine:
        engine.core.sampling = Script(engine.core)
        yield engine
