"""Parsing the farm's URL."""

import ssl

import pytest

from farm.endpoint.address import StoreAddress
from farm.errors import InputError

FINGERPRINT = "0" * 64


@pytest.mark.parametrize("scheme", ["rediss", "REDISS", "RediSS"])
def test_tls_scheme_is_case_insensitive(scheme):
    address = StoreAddress.parse(f"{scheme}://:secret@head:6380/2?ssl_cert_reqs=none")
    assert address.broker_url == "rediss://:secret@head:6380/2"
    assert address.tls == {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("rediss://:secret@head?ssl_ca_cert=file", "'ssl_ca_cert'"),
        ("redis://:secret@head?ssl=true", "'ssl'"),
        ("redis://:secret@head?ssl_ca_certs=file", "'ssl_ca_certs'"),
        (f"redis://:secret@head?ssl_fingerprint={FINGERPRINT}", "'ssl_fingerprint'"),
        (f"rediss://:secret@head?ssl_fingerprint={FINGERPRINT}&ssl_ca_certs=file", "'ssl_ca_certs'"),
        (f"rediss://:secret@head?ssl_fingerprint={FINGERPRINT[:-1]}", "64"),
        ("rediss://:secret@head?ssl_fingerprint=", "one value"),
        ("unix:///socket?timeout", "'timeout'"),
        ("unix:///socket?db=1&db=2", "one value"),
        ("unix://socket", "malformed"),
        ("redis://:secret@head/one", "malformed"),
        ("redis://:1?secret@head", "malformed"),
        ("redis://:1#secret@head", "malformed"),
        ("redis://:1/secret@head", "malformed"),
    ],
)
def test_invalid_url_is_refused_without_showing_the_password(url, message):
    with pytest.raises(InputError, match=message) as error:
        StoreAddress.parse(url)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    "url", ["redis://head/3", "redis://head?db=3", "unix:///socket?db=3&password=secret"]
)
def test_database_number_is_read(url):
    assert StoreAddress.parse(url).db == 3
