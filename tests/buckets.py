"""A real S3 server, SeaweedFS, for the tests that use the fixture `bucket`.

With no endpoint or keys a store's client asks a cloud's metadata address, so these tests run only where
loopback is the whole network: `unshare -rn python -m pytest -m bucket`.
"""

import contextlib
import fcntl
import http.client
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import time
import uuid

import pytest

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
PORT = 8333
NO_SERVER = "needs SeaweedFS's `weed` on PATH: micromamba create -p DIR -c conda-forge seaweedfs"
_SET_FLAGS, _UP = 0x8914, 1


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def raise_loopback():
    assert is_isolated()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _answers(method, path, port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        try:
            connection.request(method, path)
            return connection.getresponse().status
        except OSError:
            return None


@contextlib.contextmanager
def server():
    """Gives the environment for reaching the bucket `tests`."""
    raise_loopback()
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [f"-s3.port={PORT}", "-volume.max=64", "-master.volumeSizeLimitMB=1024"]
        process = subprocess.Popen(command, env=os.environ | KEYS, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while not (_answers("GET", "/", PORT) and _answers("POST", "/buckets/tests/", 8888) == 201):
                assert process.poll() is None and time.monotonic() < deadline, open(log.name).read()[-2000:]  # noqa: SIM115
                time.sleep(0.2)
            yield KEYS | {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
                "AWS_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "no_proxy": "*",
            }
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def s3_environment():
    if not shutil.which("weed"):
        pytest.skip(NO_SERVER)
    if not is_isolated():
        pytest.skip("needs a network of its own: unshare -rn python -m pytest -m bucket")
    with server() as environment:
        yield environment


@pytest.fixture
def bucket(s3_environment, monkeypatch):
    """The address of an empty folder in a bucket. This process and those that it starts can reach it."""
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://tests/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.bucket)])
def place(request, tmp_path):
    """An empty folder, once on the disk and once in a bucket."""
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_environment" in item.fixturenames:
            item.add_marker("bucket")
