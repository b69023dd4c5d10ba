"""A client trusts what it would without rankshift, and only the first is spared the reading."""

import ssl
from pathlib import Path

import certifi
import httpcore2
import httpx2
import openai
import pytest

from rankshift.agents import certificates


@pytest.fixture
def files_read(monkeypatch):
    """The files of certificates that are read after `read_ahead`."""
    monkeypatch.setenv("SSL_CERT_FILE", certifi.where())
    # So that it is put back afterwards.
    monkeypatch.setattr(httpcore2, "default_ssl_context", httpcore2.default_ssl_context)
    certificates.read_ahead()
    read = []
    load = ssl.SSLContext.load_verify_locations

    def load_and_note(context, cafile, *others):
        read.append(cafile)
        load(context, cafile, *others)

    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", load_and_note)
    return read


def test_the_first_client_reads_no_certificates(files_read):
    openai.OpenAI(base_url="http://127.0.0.1:1/v1", api_key="none").close()
    assert not files_read


def test_two_clients_trust_the_same_and_share_no_context(files_read):
    first = httpx2.create_ssl_context()
    second = httpx2.create_ssl_context()
    assert files_read == [certifi.where()]
    assert first is not second
    assert first.verify_mode == ssl.CERT_REQUIRED
    assert first.get_ca_certs() == second.get_ca_certs()


def test_an_agent_that_names_other_certificates_gets_those(files_read, monkeypatch, tmp_path):
    first, end, _ = Path(certifi.where()).read_text().partition("-----END CERTIFICATE-----")
    (tmp_path / "one.pem").write_text(first + end)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "one.pem"))
    assert len(httpx2.create_ssl_context().get_ca_certs()) == 1
