"""S3 clients, from the fields of Airflow's `aws` connections."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import AssumeRoleCredentialFetcher, DeferredRefreshableCredentials
from botocore.exceptions import NoCredentialsError

# Callers try again themselves, and a triggerer has few threads to spare.
_BOUNDS = {"connect_timeout": 5, "read_timeout": 15, "retries": {"mode": "standard", "total_max_attempts": 2}}
_MOST_CLIENTS = 32

_clients: dict[object, Any] = {}
_lock = threading.Lock()


def client_for(connection: Mapping[str, str]) -> Any:
    """Return the one client that this process has for these fields, since making one is slow."""
    key = _key(connection)
    if (client := _clients.get(key)) is None:
        with _lock:
            if (client := _clients.get(key)) is None:
                if len(_clients) >= _MOST_CLIENTS:
                    _clients.clear()
                client = _clients[key] = _make_client(connection)
    return client


def forget_client(connection: Mapping[str, str]) -> None:
    """Have the next client read its credentials again."""
    _clients.pop(_key(connection), None)


def _key(connection: Mapping[str, str]) -> object:
    return os.getpid(), frozenset(connection.items())


def _make_client(connection: Mapping[str, str]) -> Any:
    def field(*names: str) -> str | None:
        return next((value for name in names if (value := connection.get(name, "").strip())), None)

    options = _BOUNDS | _mapping(connection, "config_kwargs")
    if is_unsigned := options.get("signature_version") == "unsigned":
        options["signature_version"] = UNSIGNED
    verify = field("verify")
    shared = {
        "region_name": field("region_name", "region"),
        "verify": {"true": True, "false": False}.get(str(verify).lower(), verify),
        "config": Config(**options),
    }
    session = boto3.Session(
        aws_access_key_id=field("login", "aws_access_key_id"),
        aws_secret_access_key=field("password", "aws_secret_access_key"),
        aws_session_token=field("aws_session_token"),
        profile_name=field("profile_name", "profile"),
    )
    if not is_unsigned and session.get_credentials() is None:
        raise NoCredentialsError
    if field("role_arn"):
        session = _assume_role(session, connection, shared)
    return session.client("s3", endpoint_url=_endpoint(connection, "s3"), **shared)


def _assume_role(source: Any, connection: Mapping[str, str], shared: Mapping[str, Any]) -> Any:
    """Return a session that renews the role's credentials, since a wait can outlast them."""
    if connection.get("assume_role_method", "assume_role") != "assume_role":
        raise ValueError("assume_role_method can only be assume_role; use a profile for the others")
    sts = source.client("sts", endpoint_url=_endpoint(connection, "sts"), **shared)
    fetcher = AssumeRoleCredentialFetcher(
        client_creator=lambda *_, **__: sts,
        source_credentials=source.get_credentials(),
        role_arn=connection["role_arn"].strip(),
        extra_args={"RoleSessionName": "airflow-jobgrid", **_mapping(connection, "assume_role_kwargs")},
    )
    session = botocore.session.get_session()
    session._credentials = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
    return boto3.Session(botocore_session=session, region_name=source.region_name)


def _endpoint(connection: Mapping[str, str], service: str) -> str | None:
    if own := _mapping(connection, "service_config").get(service, {}).get("endpoint_url"):
        return str(own)
    endpoint = connection.get("endpoint_url", "").strip()
    # Servers like MinIO answer for STS too. Amazon's S3 endpoints do not.
    if service == "sts" and ".amazonaws." in (urlsplit(endpoint).hostname or ""):
        return None
    return endpoint or None


def _mapping(connection: Mapping[str, str], name: str) -> dict[str, Any]:
    found = json.loads(connection.get(name) or "{}")
    if not isinstance(found, dict):
        raise ValueError(f"{name} is not a JSON object")
    return found
