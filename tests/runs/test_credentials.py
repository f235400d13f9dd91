"""Credentials in a URI reach no message and no stored file."""

import pytest

from procgen_kit.credentials import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://KEY:SECRET@bucket/x", "s3://***@bucket/x"),
        ("to s3://KEY:a/b+c@d#e?f@bucket/x: no", "to s3://***@bucket/x: no"),
        ("https://token@host/a", "https://***@host/a"),
        ("postgresql+psycopg://me:it's@db:5432/x", "postgresql+psycopg://***@db:5432/x"),
        ("'s3://a:b@c','gs://d:e@f'", "'s3://***@c','gs://***@f'"),
        (
            "s3://b?access_key=A&region=r&secret_key=B/c",
            "s3://b?access_key=***&region=r&secret_key=***",
        ),
        ("'abfs://h/c?sv=1&sig=abc' failed", "'abfs://h/c?sv=1&sig=***' failed"),
        ("mysql://db/x?password=a", "mysql://db/x?password=***"),
    ],
)
def test_redact_masks_credentials(text, expected):
    assert redact(text) == expected
    assert redact(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "file:///home/me@work/a:b@c",
        "s3://bucket/me@work?endpoint_override=127.0.0.1:9000",
        "http://127.0.0.1:5000 belongs to me@example.org",
        "what?key=1",
    ],
)
def test_redact_leaves_other_text_alone(text):
    assert redact(text) == text
