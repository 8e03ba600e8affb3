"""Bytes become the right text, and a guess at anything but Unicode is told."""

import pytest

from structgen import InputError
from structgen.client.encodings import SAMPLE_BYTES, decode, encoding_of

TEXTS = {
    "cp1252": "La livraison a été retardée, mais le café était très bon et le reçu est déjà payé.",
    "cp1250": "Wczoraj złożyłam zamówienie na żółtą łódź, którą chcę odebrać w piątek po południu.",
    "cp1251": "Заказ пришёл вовремя, спасибо за быструю доставку.",
    "cp932": "注文した商品は昨日届きました。ありがとうございます。",
    "gb18030": "我们昨天收到了订购的商品，非常感谢你们的服务。",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("text", [TEXTS["cp1250"], "BMW and OTTO are words, and no file signatures."])
def test_unicode_needs_no_notice(encoding, text):
    assert decode(text.encode(encoding), "a.txt", pytest.fail) == text


@pytest.mark.parametrize("encoding", TEXTS)
def test_any_other_guess_is_named(encoding):
    notices = []
    assert decode(TEXTS[encoding].encode(encoding), "a.txt", notices.append) == TEXTS[encoding]
    (notice,) = notices
    assert "a.txt" in notice and encoding in notice and "--encoding" in notice


def test_the_encoding_given_yields_only_to_a_mark():
    assert decode("καλημέρα".encode("cp1253"), "a", pytest.fail, "cp1253") == "καλημέρα"
    assert decode("é".encode(), "a", pytest.fail, "cp1252") == "Ã©"
    assert decode("é".encode("utf-16"), "a", pytest.fail, "cp1252") == "é"
    assert encoding_of("é".encode(), "a", pytest.fail, "cp1252", trust_unicode=True) == "utf-8"
    assert encoding_of(b"plain", "a", pytest.fail, "utf-16", trust_unicode=True) == "utf-8"


@pytest.mark.parametrize("start", ["", "a"])
def test_a_sample_may_end_inside_a_character(start):
    assert encoding_of((start + "é" * SAMPLE_BYTES).encode()[:SAMPLE_BYTES], "a", pytest.fail) == "utf-8"


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (b"%PDF-1.7\n", "cp1252", "not text but application/pdf"),
        (bytes(range(256)), None, "binary file.*--encoding"),
        (b"caf\xe9 noir", "utf-8", "at byte 3.*--encoding"),
    ],
    ids=range(3),
)
def test_what_is_no_text_gets_a_message(data, given, message):
    with pytest.raises(InputError, match=message):
        decode(data, "a", pytest.fail, given)
