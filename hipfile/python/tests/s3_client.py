"""The tests' own way to the S3 server, which shares no code with the library."""

import hashlib
import hmac
import os
from datetime import UTC, datetime
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree


def signed_url(method, path, **query):
    """A URL that allows one request, by version 4 of S3's signatures."""
    endpoint = os.environ["AWS_ENDPOINT_URL"].rstrip("/")
    now = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
    scope = f"{now[:8]}/{os.environ['AWS_REGION']}/s3/aws4_request"
    query |= {
        "X-Amz-Algorithm": "AWS4-HMAC-SHA256",
        "X-Amz-Credential": f"{os.environ['AWS_ACCESS_KEY_ID']}/{scope}",
        "X-Amz-Date": now,
        "X-Amz-Expires": "3600",
        "X-Amz-SignedHeaders": "host",
    }
    encoded = urlencode(sorted(query.items()), quote_via=quote)
    host = f"host:{urlsplit(endpoint).netloc}\n"
    request = f"{method}\n{quote(path)}\n{encoded}\n{host}\nhost\nUNSIGNED-PAYLOAD"
    claim = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{os.environ['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in [*scope.split("/"), claim]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    return f"{endpoint}{quote(path)}?{encoded}&X-Amz-Signature={signature.hex()}"


def ask(method, path, body=None, **query):
    url = urlsplit(signed_url(method, path, **query))
    connection = HTTPConnection(url.netloc, timeout=60)
    try:
        connection.request(method, f"{url.path}?{url.query}", body)
        answer = connection.getresponse()
        content = answer.read()
    finally:
        connection.close()
    assert answer.status < 300, content
    return content


class Prefix(NamedTuple):
    """`prefix / name` is an object's URL, for the library."""

    bucket: str
    key: str

    @property
    def url(self):
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def get(self, name):
        return ask("GET", self._path(name))

    def put(self, name, content):
        ask("PUT", self._path(name), content)

    def delete(self, name):
        ask("DELETE", self._path(name))

    def signed(self, name):
        return signed_url("GET", self._path(name))

    def names(self):
        return self._keys({"list-type": "2"})

    def unfinished_uploads(self):
        return self._keys({"uploads": ""})

    def download(self, folder):
        for name in self.names():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.get(name))
        return folder

    def _keys(self, query):
        listing = ask("GET", f"/{self.bucket}", prefix=f"{self.key}/", **query)
        keys = ElementTree.fromstring(listing).iterfind(".//{*}Key")
        return sorted(key.text.removeprefix(f"{self.key}/") for key in keys)

    def _path(self, name):
        return f"/{self.bucket}/{self.key}/{name}"
