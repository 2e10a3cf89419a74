"""A real S3 server on loopback: moto's, in a process of its own.

    with s3_server() as server:
        handle.save(f"{server.bucket()}/run", storage_options=server.storage_options)

While the context is open, the environment also points S3 clients at the server, for programs that take no
`storage_options`, and keeps them from asking a cloud's metadata address for credentials.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import urllib.request
import uuid
from collections.abc import Iterator
from typing import Any
from unittest import mock

KEY = SECRET = "testing"
REGION = "us-east-1"

# It ends when its input closes, so that it never outlives the tests.
SERVER = """
import logging, os, sys
from moto.server import ThreadedMotoServer

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
os._exit(0)
"""


@dataclasses.dataclass(frozen=True)
class S3Server:
    port: int

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def storage_options(self) -> dict[str, Any]:
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def environment(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def bucket(self) -> str:
        """The s3:// URL of a new, empty bucket."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self.endpoint}/{name}", method="PUT"), timeout=120).close()
        return f"s3://{name}"

    def filesystem(self) -> Any:
        """An s3fs client that caches no listing, for looking at what was written."""
        import s3fs

        return s3fs.S3FileSystem(**self.storage_options, use_listings_cache=False, skip_instance_cache=True)


@contextlib.contextmanager
def s3_server() -> Iterator[S3Server]:
    settings = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings) as process:
        try:
            port = process.stdout.readline()
            if not port:
                raise RuntimeError("moto's S3 server did not start. Is moto[server] installed?")
            server = S3Server(int(port))
            with mock.patch.dict(os.environ, server.environment):
                yield server
        finally:
            process.kill()
