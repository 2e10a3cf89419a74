"""The real GCS and Azure clients, anonymous, against a stand-in on loopback that has one empty bucket."""

import http.server
import json
import os
import threading
import urllib.parse

import pytest

import lockstep
from tests.support.checkpoints import Counting
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.full

EMPTY_CONTAINER = b'<?xml version="1.0"?><EnumerationResults><Blobs/><NextMarker/></EnumerationResults>'


class OneBucket(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        is_gcs, path = "/storage/v1/" in url.path, url.path.rstrip("/")
        is_found = path.endswith(("/there", "/there/o"))
        if is_gcs:
            body = json.dumps(
                {"name": "there"} if is_found else {"error": {"code": 404, "message": "Not Found"}}
            ).encode()
        else:
            body = EMPTY_CONTAINER if is_found and "comp=list" in url.query else b""
        self.send_response(200 if is_found else 404)
        self.send_header("Content-Type", "application/json" if is_gcs else "application/xml")
        self.send_header("Content-Length", str(len(body)))
        if not is_found:
            self.send_header("x-ms-error-code", "BlobNotFound" if "/there/" in path else "ContainerNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_misspelled_bucket_is_no_new_run(scheme):
    def run(strategy):
        # gcsfs would otherwise ask Google over gRPC what kind of bucket this is.
        os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), OneBucket)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        options = {
            "gs": {"token": "anon", "endpoint_url": endpoint, "project": "none"},
            "az": {"connection_string": f"BlobEndpoint={endpoint}/account", "anon": True},
        }[scheme]
        handle = Counting(strategy).handle
        with pytest.raises(lockstep.CheckpointError, match="bucket or container 'tehre'"):
            lockstep.CheckpointManager(handle, f"{scheme}://tehre/run", storage_options=options).resume()
        return lockstep.CheckpointManager(handle, f"{scheme}://there/run", storage_options=options).resume()

    assert on_ranks("local", 1, run) == [0]
