"""Decides which Ray cluster a study joins, from `--address` and `RAY_ADDRESS`."""

import os
from collections.abc import Callable

from trainables.errors import InputError


def resolve_cluster_address(address_option: str | None, notify: Callable[[str], None]) -> str | None:
    """Return the address of the cluster to join, or None to start a local Ray instance."""
    if address_option:
        return address_option
    address = os.environ.get("RAY_ADDRESS", "")
    if address in ("", "local"):
        return None
    if "://" in address:  # the address of the Jobs API or of Ray Client, as exported for `ray job submit`
        notify(
            "RAY_ADDRESS is a URL, which a study cannot join, so it trains on this machine. "
            "To train on that cluster, start the study with `ray job submit`."
        )
        return None
    if is_authentication_disabled():
        raise InputError(
            f"RAY_ADDRESS is {address}, but RAY_AUTH_MODE is disabled, so anyone who can connect to that cluster can "
            "run code on it. Restart the cluster with RAY_AUTH_MODE=token and a secret in RAY_AUTH_TOKEN, or pass "
            f"--address {address} to use it regardless, or unset RAY_ADDRESS to train on this machine."
        )
    return address


def is_authentication_disabled() -> bool:
    """Ray requires a token by default, and a client can only join a cluster that has the same mode."""
    return os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled" and not has_auth_token()


def has_auth_token() -> bool:
    """Return whether the environment has a token or its path. Either overrides RAY_AUTH_MODE."""
    return bool(os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"))
