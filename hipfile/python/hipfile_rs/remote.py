"""Buckets on object stores: their keys and endpoints, what they hold, and deleting from them."""

from . import _native
from ._url import as_url

__all__ = ["list_objects", "register_bucket", "remove"]


def register_bucket(url: str, *, deadline: float | None = None, **options: str | bool) -> None:
    """Gives one bucket, such as "s3://weights", its own settings in this process.

    The options are named as their variables are, with or without the cloud's prefix:
    `endpoint_url`, `access_key_id`, `secret_access_key`, `session_token`, `region`, `ca_bundle`,
    `skip_signature`, `account_name`, `account_key` and so on. With any option, neither the cloud's
    variables nor a profile is read. A call with none puts those back in force.

    A request is tried again until it has made no progress for `deadline` seconds.
    """
    _native.register_bucket(_url(url), {name: str(it) for name, it in options.items()}, deadline)


def list_objects(prefix: str) -> dict[str, int]:
    """The size of each object under a prefix, at any depth, by its name there and in order.

    The empty objects that mark folders are left out.
    """
    return dict(_native.list_objects(_url(prefix)))


def remove(*urls: str) -> None:
    """Deletes objects, many at once. It is no error if one is not there."""
    _native.remove_objects([_url(url) for url in urls])


def _url(text: str) -> str:
    if url := as_url(text):
        return url
    raise ValueError(f"{text!r} is a local path, and not a URL such as 's3://bucket/key'")
