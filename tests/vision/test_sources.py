"""Only what is listed is fetched or opened. Every host here is the test's own, on 127.0.0.1."""

import base64
import os
import ssl
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from image_files import address, image_host, plain

from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import ImageError, MlcspecError
from mlcspec.vision import sources
from mlcspec.vision.decoding import MOST_BYTES

RED = plain("red")


def read(source, seconds=60, **options):
    access = EngineOptions(model="any", **options).media
    return sources.bytes_of(source, access, time.monotonic() + seconds)


def test_base64_is_read_however_it_is_written():
    data = bytes(range(256))
    usual, for_urls = base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode()
    wrapped = base64.encodebytes(data).decode().replace("\n", "\r\n")
    for text in (usual, usual.rstrip("="), for_urls, wrapped, quote(wrapped, safe="")):
        assert read(f"DATA:image/jpg;name=a.jpg;base64,{text}") == data
    assert read(f"\n data:image/png; base64, {usual.replace('+', '%2b')}\n") == data
    for text in ("a", "a*bc", "é"):
        with pytest.raises(ImageError, match="not valid base64"):
            read(f"data:image/png;base64,{text}")
    with pytest.raises(ImageError, match="over 20 MiB"):
        read(address(bytes(MOST_BYTES + 1)))


def test_an_unlisted_host_gets_no_connection():
    with image_host({"/a": RED}) as other, image_host({"/away": f"{other.url}/a"}) as listed:
        cases = [
            (f"{other.url}/a", ""),
            (f"{other.url}/a", listed.name),
            (f"{other.url}/a", "127.0.0.1"),  # which stands for the web's own ports
            (f"http://{listed.name}@{other.name}/a", listed.name),
            (f"http://{listed.name}\\@{other.name}/a", listed.name),
            (f"{other.url}/a#@{listed.name}", listed.name),
            (f"{listed.url}/away", listed.name),
        ]
        for url, hosts in cases:
            with pytest.raises(ImageError, match=f"'{other.name}', which is not listed"):
                read(url, allowed_media_domains=hosts)
        assert (other.connections, listed.connections) == (0, 1)
        assert read(f"{listed.url}/away", allowed_media_domains=[listed.name, other.name]) == RED
        assert other.connections == 1


def dripping(reply):
    reply.end_headers()
    while True:
        reply.wfile.write(b"a")
        time.sleep(0.01)


def test_what_a_listed_host_gives_is_bounded(tmp_path):
    def huge(reply):
        reply.send_header("Content-Length", 10**12)
        reply.end_headers()

    def endless(reply):
        reply.end_headers()
        while True:
            reply.wfile.write(bytes(2**20))

    (file := tmp_path / "a.png").write_bytes(RED)
    pages = {"/huge": huge, "/endless": endless, "/drip": dripping, "/loop": "/loop"}
    with image_host(pages | {"/file": file.as_uri(), "/a%20%C3%A9?b=%2F": RED}) as host:
        options = {"allowed_media_domains": host.name, "allowed_local_media_path": tmp_path}
        assert read(f"{host.url}/a é?b=%2F", **options) == RED
        refusals = {"huge": "over 20 MiB", "endless": "over 20 MiB", "loop": "over 5 times"}
        for page, words in (refusals | {"file": "not on the web", "gone": "404"}).items():
            with pytest.raises(ImageError, match=words):
                read(f"{host.url}/{page}", **options)
        with pytest.raises(ImageError, match="too long to fetch"):
            read(f"{host.url}/drip", 0.1, **options)


@pytest.mark.faults
def test_a_host_on_https_must_prove_its_name(tmp_path, monkeypatch):
    def certified(name, subject):
        key, certificate = tmp_path / f"{name}.key", tmp_path / f"{name}.pem"
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}"]
        subprocess.check_call([*command.split(), *names, "-keyout", key, "-out", certificate])
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
        return context

    right, wrong = certified("right", "IP:127.0.0.1"), certified("wrong", "DNS:a.example")
    (trusted := tmp_path / "trusted").write_text(
        "".join(map(Path.read_text, tmp_path.glob("*.pem")))
    )
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    with (
        image_host({"/a": RED, "/drip": dripping}, right) as final,
        image_host({"/a": f"{final.url}/a"}, right) as moved,
        image_host({"/a": f"{moved.url}/a"}) as first,
        image_host({"/a": RED}, wrong) as misnamed,
        image_host({"/a": RED}, certified("unknown", "IP:127.0.0.1")) as untrusted,
    ):
        with pytest.raises(ImageError, match=f"redirected to '{final.name}', which is not listed"):
            read(f"{moved.url}/a", allowed_media_domains=moved.name)
        assert final.connections == 0
        hosts = [host.name for host in (final, moved, first, misnamed, untrusted)]
        assert read(f"{first.url}/a", allowed_media_domains=hosts) == RED
        for host in (misnamed, untrusted):
            with pytest.raises(ImageError, match="certificate verify failed"):
                read(f"{host.url}/a", allowed_media_domains=hosts)
        with pytest.raises(ImageError, match="too long to fetch"):
            read(f"{final.url}/drip", 0.3, allowed_media_domains=hosts)


@pytest.fixture
def folder(tmp_path):
    for name in ("shown/in/a é.png", "shown too/a.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(RED)
    return tmp_path / "shown"


def test_a_file_is_opened_only_in_the_listed_folder(folder, tmp_path):
    inside, outside = folder / "in/a é.png", tmp_path / "shown too/a.png"
    for name, target in {"near": inside, "far": outside, "away": outside.parent}.items():
        (folder / name).symlink_to(target)
    (link := tmp_path / "link").symlink_to(folder)
    for path in (inside, folder / "near", link / "near"):
        assert read(path.as_uri(), allowed_local_media_path=link) == RED
    urls = [path.as_uri() for path in (outside, folder / "far", folder / "away/a.png")]
    urls += [f"{folder.as_uri()}/{up}/shown too/a.png" for up in ("..", "%2e%2e")]
    for url in (*urls, f"{outside.as_uri()}.absent", f"{inside.as_uri()}%00"):
        with pytest.raises(ImageError, match="outside any folder that is listed"):
            read(url, allowed_local_media_path=folder)
    for options in ({}, {"allowed_local_media_path": ""}):
        with pytest.raises(ImageError, match="outside any folder that is listed"):
            read(inside.as_uri(), **options)
    with pytest.raises(ImageError, match="no address"):
        read(str(inside))
    assert read(outside) == RED  # an object, which only a Python program can give


def test_a_link_made_after_the_check_is_not_followed(folder, tmp_path):
    (folder / "away").symlink_to(tmp_path / "shown too")
    with pytest.raises(ImageError, match="cannot be opened"):
        sources.read_file(folder / "away/a.png", within=folder)


def test_a_file_must_be_regular_and_small(folder):
    os.mkfifo(folder / "pipe")
    with open(folder / "large", "wb") as file:
        file.truncate(MOST_BYTES + 1)
    refusals = {"pipe": "regular", "in": "regular", "large": "over 20 MiB", "gone": "No such"}
    for name, words in refusals.items():
        with pytest.raises(ImageError, match=words):
            read((folder / name).as_uri(), allowed_local_media_path=folder)


def test_the_options_are_spelled_as_in_vllm(folder):
    for limit in (2, "2", "image=2", '{"image": 2, "video": 0}', {"image": 2}):
        assert EngineOptions(model="any", limit_mm_per_prompt=limit).media.most_images == 2
    access = EngineOptions(model="any", allowed_media_domains=["A.example,[::1]:81"]).media
    assert access.lists("https", "a.example", 443) and access.lists("http", "::1", 81)
    assert not access.lists("https", "b.a.example", 443)
    wrong = {"allowed_media_domains": "*", "limit_mm_per_prompt": "-1"}
    for name, value in (wrong | {"allowed_local_media_path": folder / "gone"}).items():
        with pytest.raises(MlcspecError, match=name.replace("_", "-")):
            EngineOptions(model="any", **{name: value})
