"""Archives that are kept between builds."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcspec.host.files import replacing, short_digest


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, **options)


def pack(folder, archive):
    with replacing(archive) as partial:
        run("tar", "-cf", partial, "-I", "xz -T0 -0", "-C", folder, ".")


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
