"""What `aws s3` would use, as botocore finds it. The native half asks if no variable has keys."""

from collections.abc import Callable
from typing import NamedTuple


class Profile(NamedTuple):
    region: str | None
    endpoint: str | None
    ca_bundle: str | None
    # Gives the access key, the secret key and the token, and renews them before they expire.
    keys: Callable[[], tuple[str, str, str | None]]


def find() -> Profile | None:
    try:
        from botocore.session import Session
    except ImportError:
        return None
    session = Session()
    credentials = session.get_credentials()
    if credentials is None:
        return None

    def keys() -> tuple[str, str, str | None]:
        frozen = credentials.get_frozen_credentials()
        return frozen.access_key, frozen.secret_key, frozen.token

    settings = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(settings.get("services"), {})
    return Profile(
        region=settings.get("region"),
        endpoint=services.get("s3", {}).get("endpoint_url") or settings.get("endpoint_url"),
        ca_bundle=settings.get("ca_bundle"),
        keys=keys,
    )
