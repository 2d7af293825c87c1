"""Build a model and its draft in dist/, serve them, and ask with and without speculation.

QUICKSTART_TARGET and QUICKSTART_DRAFT name other models: hub ids or folders.
"""

import argparse
import http.client
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TARGET = os.environ.get("QUICKSTART_TARGET", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
DRAFT = os.environ.get("QUICKSTART_DRAFT", "HuggingFaceTB/SmolLM2-135M-Instruct")
QUESTION = "Write a Python function that checks whether a number is prime."


def shown(*arguments: object) -> list[str]:
    words = list(map(str, arguments))
    print(f"\n$ mlcspec {shlex.join(words)}", flush=True)
    return [sys.executable, "-m", "mlcspec", *words]


def build(model: str, name: str) -> None:
    folder, library = f"dist/{name}", f"dist/libs/{name}.so"
    config = f"{folder}/mlc-chat-config.json"
    flags = [model, "-o", folder]
    stages = {
        f"{folder}/weights.safetensors": ["convert_weight", *flags],
        config: ["gen_config", *flags],
        library: ["compile", config, "--device", "cpu", "-o", library],
    }
    for output, arguments in stages.items():
        command = shown(*arguments)
        made_from = Path(f"dist/.quickstart/{name}-{arguments[0]}")
        if Path(output).exists() and made_from.exists() and made_from.read_text() == model:
            print("Already done.")
            continue
        made_from.unlink(missing_ok=True)
        if status := subprocess.call(command):
            sys.exit(status)
        made_from.parent.mkdir(exist_ok=True)
        made_from.write_text(model)


def wait_for_port(server: subprocess.Popen[str]) -> int:
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if ready := re.match(r"Serving at http://.*:(\d+)", line):
            return int(ready[1])
    sys.exit(server.wait())


@contextmanager
def serving(command: list[str], stay: bool = False) -> Iterator[int]:
    """The port of a running server. With `stay`, it is left up afterwards, until Ctrl-C."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield (port := wait_for_port(server))
            if stay:
                print(f"\nStill serving at http://127.0.0.1:{port}/v1. Ctrl-C stops.", flush=True)
                sys.stderr.writelines(server.stderr)
        finally:
            server.terminate()
            sys.stderr.writelines(server.stderr)


def ask(port: int, question: str, **fields: object) -> tuple[str, dict[str, float]]:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **fields}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    key = {"Authorization": f"Bearer {os.environ.get('MLCSPEC_API_KEY')}"}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), key)
    reply = json.load(connection.getresponse())
    connection.close()
    if "error" in reply:
        sys.exit(f"Error: {reply['error']['message']}")
    return reply["choices"][0]["message"]["content"], reply["usage"]["extra"]


def compare(port: int) -> bool:
    ask(port, "Say hello.", max_tokens=16)  # so that neither timing includes reading the weights
    print(f"\n> {QUESTION}\n", flush=True)
    plain_answer, plain = ask(port, QUESTION, max_tokens=160, speculative=False)
    answer, fast = ask(port, QUESTION, max_tokens=160)
    slow_speed, fast_speed = plain["decode_tokens_per_s"], fast["decode_tokens_per_s"]
    print(f"{answer}\n")
    print(f"Without speculation  {slow_speed:6.1f} tokens/s")
    print(
        f"With speculation     {fast_speed:6.1f} tokens/s  ({fast_speed / (slow_speed or 1):.2f}x; "
        f"drafts supplied {fast['accepted_tokens']} of {fast['completion_tokens']} tokens)"
    )
    print(f"The answers are {'identical' if answer == plain_answer else 'DIFFERENT'}.", flush=True)
    return answer == plain_answer


def main() -> None:
    parser = argparse.ArgumentParser("scripts/quickstart", description=__doc__)
    parser.add_argument("--serve", action="store_true", help="leave the server up, until Ctrl-C")
    parser.add_argument("--port", help="default: 8000 with --serve, otherwise any free one")
    options = parser.parse_args()

    build(TARGET, "target")
    build(DRAFT, "draft")
    command = shown(
        *("serve", "dist/target", "--model-lib", "dist/libs/target.so"),
        *("--additional-models", "dist/draft,dist/libs/draft.so"),
        *("--speculative-mode", "small_draft", "--device", "cpu"),
        *("--port", options.port or ("8000" if options.serve else "0")),
    )
    with serving(command, stay=options.serve) as port:
        if not compare(port):
            sys.exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
