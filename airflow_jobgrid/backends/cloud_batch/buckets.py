"""Creating the buckets that jobs are to write to."""

from __future__ import annotations

from typing import Any

from google.api_core import exceptions

from airflow_jobgrid.core.spec import JobSpec

_API = "https://storage.googleapis.com/storage/v1/b"


class Buckets:
    def __init__(self, session: Any, project: str, region: str, api: str = _API) -> None:
        self._session = session
        self._project = project
        self._region = region
        self._api = api
        self._present: set[str] = set()

    def create_missing(self, spec: JobSpec) -> None:
        writable = (mount.source for mount in spec.mounts if not mount.read_only)
        for name in {
            source.split("/")[2] for source in writable if source.startswith("gs://")
        } - self._present:
            # Only 404 means that it is missing. The controller need not be allowed to see a bucket.
            if self._request("GET", f"{self._api}/{name}").status_code == 404:
                bucket = {"name": name, "location": self._region}
                reply = self._request("POST", self._api, params={"project": self._project}, json=bucket)
                if not reply.ok and reply.status_code != 409:
                    raise exceptions.FailedPrecondition(
                        f"the bucket {name} cannot be created: {reply.text[:300]}"
                    )
            self._present.add(name)

    def _request(self, method: str, url: str, **details: Any) -> Any:
        try:
            reply = self._session.request(method, url, timeout=30, **details)
        except OSError as error:
            raise exceptions.ServiceUnavailable(
                f"Cloud Storage does not answer ({type(error).__name__})"
            ) from None
        if reply.status_code == 429 or reply.status_code >= 500:
            raise exceptions.ServiceUnavailable(f"Cloud Storage answers {reply.status_code}")
        return reply
