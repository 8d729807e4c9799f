import uuid

import pytest

from scripts.local_airflow import wait_until
from tests.backends.site import Site
from tests.support.slurm import AWKWARD_NAME, SlurmCluster


@pytest.fixture
def own_cluster(shared_folder):
    """Start a cluster that the test may break. Ask for it before `site_on`."""
    clusters = []

    def start(**options):
        clusters.append(SlurmCluster(shared_folder, uuid.uuid4().hex[:6], **options).start())
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.lab("down")


@pytest.fixture
def tools(tmp_path):
    """Put a script in front of one of Slurm's commands. It reaches the real one as `$REAL`."""
    (folder := tmp_path / "tools").mkdir()

    def replace(name, script):
        (folder / name).write_text(f"#!/bin/bash\nREAL=/usr/bin/{name}\n{script}\n")
        (folder / name).chmod(0o755)

    replace.folder = folder
    return replace


@pytest.fixture
def site_on(tmp_path, tools):
    """Start a controller on a cluster. It must leave nothing in the work folder."""
    sites, workdir = [], tmp_path / AWKWARD_NAME

    def start(cluster, **arguments):
        backend = cluster.backend(workdir, tools.folder, **arguments)
        sites.append(Site(backend, tmp_path, cluster.connections | {"vault": {"password": "s3cr3t 'x'\n$y"}}))
        sites[-1].start_controller()
        return sites[-1]

    def leftovers():
        return list(workdir.glob("*/jg-*"))

    yield start
    for site in sites:
        try:
            site.cancel_everything()
            wait_until(lambda: not leftovers(), leftovers, 60, 0.2)
        finally:
            site.stop_controller()
