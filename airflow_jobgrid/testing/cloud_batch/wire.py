"""What goes over the wire: the services' messages, and refusals."""

from __future__ import annotations

from typing import Any, TypeAlias

import grpc
from google.cloud import batch_v1
from google.cloud.logging_v2 import types as logging_types

# Plain protobuf messages. They have no type information, but are much faster than their proto-plus wrappers.
Message: TypeAlias = Any


def batch_type(name: str) -> Any:
    return getattr(batch_v1, name).pb()


def logging_type(name: str) -> Any:
    return getattr(logging_types, name).pb()


class RefusalError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> RefusalError:
    return RefusalError(grpc.StatusCode.INVALID_ARGUMENT, message)


def not_found(name: str) -> RefusalError:
    return RefusalError(grpc.StatusCode.NOT_FOUND, f"Resource '{name}' was not found")


def require(condition: object, message: str) -> None:
    if not condition:
        raise invalid(message)
