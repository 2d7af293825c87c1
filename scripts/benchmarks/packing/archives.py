"""Archives that are kept between builds."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcspec.host.files import replacing, short_digest


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


def pack(folder, archive):
    with replacing(archive) as partial:
        # Libraries share much of their code, which only a large dictionary finds.
        run("tar", "-cf", partial, "-I", "xz --lzma2=preset=1,dict=64MiB", "-C", folder, ".")


def kept(cache, fill, *arguments):
    """An archive of what `fill(folder, *arguments)` writes, made again if that code changes."""
    source = Path(fill.__code__.co_filename)
    key = short_digest((source.read_text(), arguments))
    if not (archive := cache / f"{source.stem}-{key}.tar.xz").exists():
        print(f"Packing {archive}", flush=True)
        with TemporaryDirectory() as folder:
            fill(Path(folder), *arguments)
            pack(folder, archive)
    return archive
