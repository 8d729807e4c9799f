"""A StatsD server and an OTLP collector on loopback, each with the settings that lead Airflow to it."""

import socketserver
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest


class Received:
    """Metrics by name, with any tags after it, as in `name[key=value]`."""

    def __init__(self):
        self.env = {}
        self.gauges, self.counts, self.timed = {}, Counter(), Counter()


@contextmanager
def statsd():
    received = Received()

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            name, _, rest = self.request[0].decode().rpartition(":")
            value, kind = rest.split("|")
            if kind == "g":
                received.gauges[name] = float(value)
            elif kind == "c":
                received.counts[name] += int(value)
            else:
                received.timed[name] += 1

    with _serving(socketserver.UDPServer(("127.0.0.1", 0), Handler)) as port:
        options = {"STATSD_ON": "True", "STATSD_HOST": "127.0.0.1", "STATSD_PORT": str(port)}
        received.env = {f"AIRFLOW__METRICS__{name}": value for name, value in options.items()}
        yield received


@contextmanager
def otlp():
    received = Received()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportMetricsServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for scope in (scope for resource in request.resource_metrics for scope in resource.scope_metrics):
                for metric in scope.metrics:
                    _take(metric, received)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with _serving(HTTPServer(("127.0.0.1", 0), Handler)) as port:
        received.env = {
            "AIRFLOW__METRICS__OTEL_ON": "True",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }
        yield received


def _take(metric, received):
    kind = metric.WhichOneof("data")
    for point in getattr(metric, kind).data_points:
        tags = sorted(f"{tag.key}={tag.value.string_value}" for tag in point.attributes)
        name = f"{metric.name}[{','.join(tags)}]"
        if kind == "exponential_histogram":
            received.timed[name] = point.count
        else:
            (received.gauges if kind == "gauge" else received.counts)[name] = point.as_int or point.as_double


@contextmanager
def _serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()
