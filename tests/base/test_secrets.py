import io
import logging
import os
import string
from unittest import mock
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trojscan.base.secrets import RedactingFilter, redact

# Only secrets hold a Z, so one that is left is a leak.
secrets = st.lists(st.text("Z09/+=@:?#%&!'", max_size=4), min_size=2, max_size=4).map(lambda p: f"Z{'Z'.join(p)}ZZZZZZ")
paths = st.text(string.ascii_lowercase + " /@._-", max_size=15)
prose = st.sampled_from(["", "cannot read ", "url='", "see https://example.org/a and "])
FORMS = [
    "s3://Zkey:{secret}@bucket/{path}",
    "s3://Zkey:12/{secret}@bucket/{path}",
    "https://me:{secret}@host:8443/{path}",
    "sftp://me@example.org:{secret} Z@host/{path}",
    "https://host/{path}?X-Amz-Signature={secret}",
    'https://host/{path}?disposition=attachment; filename="a b.pt"&sig={secret}&se=1',
    "https://me:{secret}@host/{path}?by=a@b&next=https://c/d&code={secret}",
    "/{path}?X-Amz-Credential={secret}",
]


@given(st.sampled_from(FORMS), secrets, paths, prose, st.sampled_from(["", " cannot be read.", "')", "\nnext line"]))
def test_no_part_of_a_secret_in_a_url_is_left(form, secret, path, before, after):
    shown = redact(before + form.format(secret=secret, path=path) + after)
    assert "Z" not in shown
    assert shown.startswith(before)
    assert shown.endswith(after)


@given(secrets, st.sampled_from([str, quote, lambda text: quote(text, safe="")]), prose)
def test_the_value_of_a_secret_variable_is_masked_anywhere(secret, spell, before):
    with mock.patch.dict(os.environ, AWS_SECRET_ACCESS_KEY=secret, MY_TOKEN=secret[:8]):
        assert redact(f"{before}{spell(secret)} end") == f"{before}*** end"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://AKIA:ab/cd+e@zoo/a.pt", "s3://zoo/a.pt"),
        ("https://me:p@ss@host/a.pt", "https://host/a.pt"),
        ("(https://host/my model.pt?sig=abc).", "(https://host/my model.pt)."),
        ("https://t0ken@host/a.pt?t0ken", "https://host/a.pt"),
        ("Authorization: Bearer abcdefghijklmnop0123", "Authorization: Bearer"),
    ],
)
def test_the_rest_of_a_url_stays(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hf://owner/name@refs/pr/1",
        "http://host:9000/model@2x.pt",
        "http://[::1]:9000/model@2x.pt",
        "s3://zoo/a::b@c/why?.pt",
        "Is s3://zoo/a.pt right? Write to me@example.org: a=b",
        "/run/secrets/token",
    ],
)
def test_text_without_secrets_is_unchanged(text, monkeypatch):
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", "/run/secrets/token")
    assert redact(text) == text


def test_the_log_filter_covers_arguments_and_tracebacks():
    handler = logging.StreamHandler(sink := io.StringIO())
    handler.addFilter(RedactingFilter())
    logger = logging.Logger("private")
    logger.addHandler(handler)
    logger.error("reading %s", "s3://a:hunter2@zoo/m.pt", exc_info=OSError("https://host/m.pt?sig=hunter2"))
    assert sink.getvalue() == "reading s3://zoo/m.pt\nOSError: https://host/m.pt\n"
