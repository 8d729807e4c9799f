"""Finding the cluster, from a `kubernetes` connection or as the client usually does."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from kubernetes import config as loader
from kubernetes.client import Configuration

from airflow_jobgrid.backends.base import BackendContext, BackendError
from airflow_jobgrid.backends.kubernetes.config import Kubernetes

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Access(NamedTuple):
    configuration: Configuration  # it renews its own token when that expires
    namespace: str


def find_access(config: Kubernetes, context: BackendContext) -> Access:
    extras = _extras(config, context)
    configuration = Configuration()
    try:
        usual_namespace = _load(extras, configuration)
    except (loader.ConfigException, OSError) as error:
        raise BackendError(
            f"Cannot find the cluster: {error}. Give Kubernetes(conn_id=), or set KUBECONFIG."
        ) from None
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):  # Their messages may quote a token.
        raise BackendError("The kubeconfig is not a valid one. Check that kubectl can use it.") from None
    if _is_set(extras, "disable_verify_ssl"):
        configuration.verify_ssl = False
    return Access(configuration, config.namespace or extras.get("namespace") or usual_namespace or "default")


def _extras(config: Kubernetes, context: BackendContext) -> Mapping[str, str]:
    if config.conn_id is None:
        return {}
    if (connection := context.connection(config.conn_id)) is None:
        raise BackendError(f"There is no connection {config.conn_id!r}. Create one of type kubernetes.")
    return {name.removeprefix("extra__kubernetes__"): value for name, value in connection.items() if value}


def _load(extras: Mapping[str, str], configuration: Configuration) -> str | None:
    """Fill in a configuration, and return the namespace that goes with it."""
    in_cluster, path, text = (
        _is_set(extras, "in_cluster"),
        extras.get("kube_config_path"),
        extras.get("kube_config"),
    )
    if sum(map(bool, (in_cluster, path, text))) > 1:
        raise BackendError(
            "The connection must give only one of in_cluster, kube_config_path and kube_config."
        )
    if in_cluster or (not path and not text and "KUBERNETES_SERVICE_HOST" in os.environ):
        loader.load_incluster_config(client_configuration=configuration)
        return _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else None

    wanted = extras.get("cluster_context")
    kubeconfig: Any
    if text:
        kubeconfig = yaml.safe_load(text)
        loader.load_kube_config_from_dict(kubeconfig, wanted, configuration, persist_config=False)
        contexts, current = kubeconfig["contexts"], kubeconfig.get("current-context")
    else:
        path = path or os.environ.get("KUBECONFIG") or "~/.kube/config"
        loader.load_kube_config(path, wanted, configuration, persist_config=False)
        kubeconfig = loader.kube_config.KubeConfigMerger(path).config
        contexts, current = (
            [context.value for context in kubeconfig["contexts"]],
            kubeconfig.safe_get("current-context"),
        )
    return next((c["context"].get("namespace") for c in contexts if c["name"] == (wanted or current)), None)


def _is_set(extras: Mapping[str, str], name: str) -> bool:
    return extras.get(name, "").lower() in {"true", "1", "yes"}
