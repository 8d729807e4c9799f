"""Opening the store that a URL names."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_jobgrid.core.errors import JobGridError
from airflow_jobgrid.hosting.connections import Lookup
from airflow_jobgrid.markers.local import LocalVolume
from airflow_jobgrid.markers.stores import Store, StoreUnreachableError
from airflow_jobgrid.markers.urls import LOCAL, Location, locate

_DEFAULT_AWS_CONNECTION = "aws_default"


def open_store(url: str, connection: Lookup, conn_id: str | None = None) -> Store:
    """Return the folder at a URL. Clients are kept, so open a store for each use and edits will show."""
    location = locate(url, conn_id)
    if location.scheme == LOCAL:
        return Store(LocalVolume(), location)
    named = _find(location.conn_id, connection) if location.conn_id else None
    if location.conn_id and named is None:
        raise JobGridError(
            f"The connection {location.conn_id!r}, for {location.url}, does not exist. "
            "Create it, or correct its name."
        )
    if location.scheme == "s3":
        return _open_s3(location, _find(_DEFAULT_AWS_CONNECTION, connection) if named is None else named)

    from airflow_jobgrid.hosting.object_storage import ObjectStorageVolume

    return Store(ObjectStorageVolume(location), location)


def _open_s3(location: Location, connection: Mapping[str, str] | None) -> Store:
    try:
        from airflow_jobgrid.markers.s3 import S3Volume
    except ModuleNotFoundError as error:
        raise JobGridError(
            f"S3 needs boto3 ({error}). Install the aws extra: pip install 'airflow-jobgrid[aws]'."
        ) from None
    conn_id = None if connection is None else location.conn_id or _DEFAULT_AWS_CONNECTION
    connection = connection or {}
    if (kind := connection.get("conn_type") or "aws") not in {"aws", "s3", "generic"}:
        raise JobGridError(f"The connection {conn_id!r} is of type {kind}. S3 needs type aws.")
    return Store(S3Volume(location.bucket, conn_id, connection), location)


def _find(conn_id: str, connection: Lookup) -> Mapping[str, str] | None:
    try:
        return connection(conn_id)
    except JobGridError:
        raise
    except PermissionError:
        raise JobGridError(f"Airflow denies access to the connection {conn_id!r}. Name another.") from None
    except Exception as error:
        # Only the kind of error, since its text can quote the connection.
        raise StoreUnreachableError(
            f"Cannot look up the connection {conn_id!r}: {type(error).__name__}"
        ) from None
