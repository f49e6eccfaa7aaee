import os

import pytest

from tests.store.proxy import Proxy


@pytest.fixture
def proxy(bucket, monkeypatch):
    """All requests to `bucket` go through it."""
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
