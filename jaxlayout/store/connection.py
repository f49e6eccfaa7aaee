"""Requests to a bucket, all through TensorStore: where they go, how they are retried, and when they end."""

import math
import os
import re
import time
from typing import Any

from jaxlayout.errors import UserError
from jaxlayout.store.address import Address
from jaxlayout.store.faults import FAULTS, reason
from jaxlayout.store.interface import LOCK_FILE

_PATIENCE = "JAXLAYOUT_STORE_PATIENCE"
_CONTACT_SECONDS = 15
_LONGEST_DELAY = 5
_ENDPOINTS = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "gs": ("STORAGE_EMULATOR_HOST",)}
_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
}
SETTINGS = (_PATIENCE, *_ENDPOINTS["s3"], *_ENDPOINTS["gs"], "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
"""A connection is made anew when one of these variables changes."""


class Connection:
    def __init__(self, first: Address) -> None:
        """Makes contact at `first`, since the keys may be good for one folder alone."""
        import tensorstore as ts

        self.patience, self.endpoint = _patience(), _endpoint(first.scheme)
        self._first, self._gave_up = first, False
        self._spec: dict[str, Any] = {"driver": "gcs", "bucket": first.bucket_name}
        if first.scheme == "s3":
            self._spec |= {"driver": "s3", "use_conditional_write": True}
            self._spec |= {"endpoint": self.endpoint} if self.endpoint else {}
        elif self.endpoint:
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", self.endpoint)
        # TensorStore reads these once. Without them it waits on a silent connection for ever.
        stall = str(math.ceil(self.patience / 6))
        os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", stall)
        os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", stall)

        # Left to look for keys itself, the S3 client prints a line for each file that it does not find.
        has_keys = first.scheme == "s3" and os.environ.get("AWS_ACCESS_KEY_ID")
        credentials = {"aws_credentials": {"type": "environment"}} if has_keys else {}

        def lane(retries: int) -> Any:
            driver, longest = self._spec["driver"], min(_LONGEST_DELAY, self.patience / 24)
            delays = {"initial_delay": f"{longest / 32:f}s", "max_delay": f"{longest:f}s"}
            return ts.Context(
                {
                    f"{driver}_request_retries": {"max_retries": retries, **delays},
                    f"{driver}_request_concurrency": {"limit": 32},
                    **credentials,
                }
            )

        retries = 5 + max(24, math.ceil(self.patience / _LONGEST_DELAY))
        self.context = lane(retries)
        try:
            self.files, self.urgent, self._once = (
                ts.KvStore.open(self._spec, context=context).result()
                for context in (self.context, lane(retries), lane(1))
            )
        except ValueError as error:
            raise UserError(f"Cannot use {first}: {reason(error)}") from None
        if problem := self._probe(_CONTACT_SECONDS):
            raise UserError(f"Cannot reach {first}: {problem}")

    def spec(self, prefix: str) -> dict[str, Any]:
        return self._spec | {"path": prefix}

    def wait(self, future: Any) -> Any:
        """A slow transfer may take any time while the store answers. After one failure, tidying is brief."""
        began = time.monotonic()
        while True:
            try:
                result = future.result(timeout=min(2, self.patience))
            except FAULTS as error:
                if not future.done():
                    # Once another thread has given up, this one does not begin the whole wait anew.
                    if not self._gave_up and time.monotonic() - began < self.patience:
                        continue
                    problem = self._probe(min(_CONTACT_SECONDS, 1 if self._gave_up else self.patience / 4))
                    if not problem:
                        began = time.monotonic()
                        continue
                    future.cancel()
                elif not future.exception():  # It ended just as the wait did.
                    continue
                elif not (problem := self._explained(future.exception())):
                    raise future.exception() from None
                self._gave_up = True
                raise ConnectionError(problem) from error
            self._gave_up = False
            return result

    def _probe(self, seconds: float) -> str | None:
        """What is wrong, if anything. It asks again and again, so one stalled request decides nothing."""
        import tensorstore as ts

        key = self._first.prefix + LOCK_FILE
        began = time.monotonic()
        problem = f"{self._server} did not answer. {self._advice}"
        asked: list[Any] = []
        tries = 0
        try:
            while (waited := time.monotonic() - began) < seconds:
                if waited >= tries * seconds / 15:
                    # A listing, since reading cannot tell a missing bucket from a missing file.
                    asked.append(self._once.list(ts.KvStore.KeyRange(f"{key}.a", f"{key}.b")))
                    tries += 1
                for answer in [future for future in asked if future.done()]:
                    asked.remove(answer)
                    if not (error := answer.exception()):
                        return None
                    problem = self._explained(error) or f"{self._server}: {reason(error)}. {self._advice}"
                    if _status(error) in (400, 401, 403, 404):
                        return problem
                time.sleep(min(0.1, 0.002 + waited / 10))
            return problem
        finally:
            for future in asked:
                future.cancel()

    def _explained(self, error: BaseException) -> str | None:
        """None unless the fault is the server's or the network's, and so says nothing of the stored bytes."""
        status, text = _status(error), str(error)
        code = re.search(r"x-amz-error-code='(\w+)'|<Code>(\w+)</Code>|\b(NoSuchBucket)\b", text)
        said = f"HTTP {status}" + (f", {code[code.lastindex or 0]}" if code else "")
        if status in (401, 403):
            return f"{self._server} refused access ({said}). Check {_KEYS[self._first.scheme]}."
        if status == 404:
            return f"{self._server} has no bucket '{self._first.bucket_name}' ({said}). Check its name."
        if status and status != 416:
            return f"{self._server} answered {said}. {self._advice}"
        if curl := re.search(r"CURL error:? ([^:\[]*)", text):
            return f"{self._server} did not answer ({curl[1].strip()}). {self._advice}"
        if text.startswith(("ABORTED", "UNAVAILABLE", "UNAUTHENTICATED", "PERMISSION_DENIED", "DEADLINE")):
            return f"{self._server}: {reason(error)}. {self._advice}"
        return None

    @property
    def _server(self) -> str:
        return self.endpoint or {"s3": "Amazon S3", "gs": "Google Cloud Storage"}[self._first.scheme]

    @property
    def _advice(self) -> str:
        return f"Check {_ENDPOINTS[self._first.scheme][-1]} and the network."


def _status(error: BaseException) -> int | None:
    match = re.search(r"http_response_code='(\d+)'", str(error))
    return int(match[1]) if match else None


def _endpoint(scheme: str) -> str | None:
    for name in _ENDPOINTS[scheme]:
        if url := os.environ.get(name, "").rstrip("/"):
            url = f"http://{url}" if scheme == "gs" and "://" not in url else url
            if not re.fullmatch(r"https?://[^@\s?#]+", url):  # Not repeated, since it may hold a password.
                raise UserError(f"{name} must be http://HOST[:PORT] or https://HOST[:PORT], with no keys.")
            return url
    return None


def _patience() -> float:
    text = os.environ.get(_PATIENCE, "120")
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or float(text) < 1:
        raise UserError(f"{_PATIENCE} is {text!r}. Give a number of seconds, 1 or more.")
    return float(text)
