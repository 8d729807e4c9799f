import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import requests

from airflow_jobgrid import Mount
from airflow_jobgrid.backends.cloud_batch.buckets import Buckets
from tests.backends.driver import spec_of


def test_only_missing_buckets_for_output_are_created_and_only_once():
    created = []

    class Storage(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error({"/b/hidden": 403}.get(self.path, 404))

        def do_POST(self):
            created.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

    mounts = [Mount("gs://in", "/a", read_only=True), Mount("gs://out/x", "/b"), Mount("gs://hidden", "/c")]
    with HTTPServer(("127.0.0.1", 0), Storage) as server, requests.Session() as session:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        session.trust_env = False
        buckets = Buckets(session, "p", "europe-west4", f"http://127.0.0.1:{server.server_port}/b")
        for _ in range(2):
            buckets.create_missing(spec_of(command=["true"], mounts=mounts))
        server.shutdown()
    assert created == [("/b?project=p", {"name": "out", "location": "europe-west4"})]
