import os
import time
import uuid

import pytest
from airflow.sdk.io import attach
from fsspec.implementations.memory import MemoryFileSystem

from airflow_jobgrid import triggers
from tests.markers.support import Site


@pytest.fixture
def s3(bucket):
    return Site(bucket.url, bucket.put)


@pytest.fixture
def local(tmp_path):
    def put(*keys, content=b""):
        for key in keys:
            (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / key).write_bytes(content)
            os.utime(tmp_path / key, (time.time(),) * 2)  # The kernel's own stamps lag by a tick.

    return Site(str(tmp_path), put)


@pytest.fixture
def memory():
    files = attach("memory", fs=MemoryFileSystem()).fs
    url = f"memory://{uuid.uuid4().hex}"
    return Site(url, lambda *keys, content=b"": files.pipe({f"{url}/{key}": content for key in keys}))


@pytest.fixture(params=["s3", "local", "memory"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    for name in ("_STORING_SECONDS", "_SCHEDULING_SECONDS"):
        monkeypatch.setattr(triggers.base, name, 0)
