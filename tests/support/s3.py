"""A real S3 server on loopback: moto's, in a process of its own.

    with s3_server() as server:
        handle.save(f"{server.bucket()}/run", storage_options=server.storage_options)

While the context is open, the environment also points S3 clients at the server, for programs that take no
`storage_options`, and keeps them from asking a cloud's metadata address for credentials.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import urllib.request
import uuid
from unittest import mock

KEY = SECRET = "testing"
REGION = "us-east-1"

# moto behind a front that can be told to fail. It ends when its input closes, and never outlives the tests.
SERVER = """
import json, logging, os, socket, sys, threading, time
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

moto, lock = create_backend_app("s3"), threading.Lock()
faults, requests = {}, []

def front(environ, start_response):
    method, path = environ["REQUEST_METHOD"], environ["PATH_INFO"]
    with lock:
        requests.append([method, path, environ.get("HTTP_RANGE")])
        if "writes_before_outage" in faults and method == "PUT":
            faults["writes_before_outage"] -= 1
        is_away = faults.get("writes_before_outage", 0) < 0
        is_busy = faults.get("busy_once") and requests.count(requests[-1]) == 1
        is_busy = is_busy or f"partNumber={faults.get('refused_part')}" in environ["QUERY_STRING"]
    time.sleep(faults.get("seconds", 0))
    if is_away:
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionError
    if is_busy or faults.get("denied"):
        status, code = ("503 Slow Down", "SlowDown") if is_busy else ("403 Forbidden", "AccessDenied")
        body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(status, [("Content-Length", str(len(body)))])
        return [body]
    return moto(environ, start_response)

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, front, threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
for line in sys.stdin:
    with lock:
        print(json.dumps(requests), flush=True)
        faults, requests = json.loads(line), []
os._exit(0)
"""


@dataclasses.dataclass(frozen=True)
class S3Server:
    port: int
    process: subprocess.Popen

    def set_faults(self, **faults):
        """Behave like this from now on, and return [method, path, range] of each request since the last call.

        `writes_before_outage=n` drops every connection after n uploads (-1: at once), `busy_once=True`
        answers 503 the first time that it sees each request, and `denied=True` answers 403. `refused_part=n`
        answers 503 to that part of each upload, and `seconds` delays each answer.
        """
        self.process.stdin.write(json.dumps(faults).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def storage_options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def bucket(self):
        """The s3:// URL of a new, empty bucket."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(urllib.request.Request(f"{self.endpoint}/{name}", method="PUT"), timeout=120).close()
        return f"s3://{name}"

    def filesystem(self):
        """An s3fs client that caches no listing, for looking at what was written."""
        import s3fs

        return s3fs.S3FileSystem(**self.storage_options, use_listings_cache=False, skip_instance_cache=True)


@contextlib.contextmanager
def s3_server():
    settings = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings) as process:
        try:
            port = process.stdout.readline()
            if not port:
                raise RuntimeError(
                    "moto's S3 server did not start. Are moto[s3], flask and flask-cors installed?"
                )
            server = S3Server(int(port), process)
            with mock.patch.dict(os.environ, server.environment):
                yield server
        finally:
            process.kill()
