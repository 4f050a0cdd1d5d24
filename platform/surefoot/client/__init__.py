"""The REST API from Python."""

from surefoot.client.client import Client
from surefoot.client.errors import ApiError, ClientError, Unreachable

__all__ = ["ApiError", "Client", "ClientError", "Unreachable"]
