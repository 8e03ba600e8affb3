"""Each format gives the text that a person sees."""

import codecs
import re
import socket

import pytest

from structgen import Document, InputError
from structgen.client.files.reading import read_bytes
from tests.client.files.making import FIXTURES, mail, pdf, picture, rezipped, scan

PAGE = """<!doctype html><html><head><title>Tab</title><style>p{width:600px}</style><script>var total=999;</script>
</head><body><div style="display: none">Preview</div><p hidden>No</p><!-- No -->
<p>Invoice 17 from Café Example &amp; Co. Total <b>42</b>.50&nbsp;€ <a href="x.html">a_b</a><img alt="No" src="x"></p>
<table><tr><td><table><tr><th>Item<th>Qty<th>Price<tr><td>Blue pens<td><td><p>1.50</table></table>
<form>12 Mill Road<br>Eastwick</form></body></html>"""
PAGE_LINES = [
    "Invoice 17 from Café Example & Co. Total 42.50 € a_b",
    "Item\tQty\tPrice",
    "Blue pens\t\t1.50",
    "12 Mill Road",
    "Eastwick",
]


def lines(content, name):
    return [line for line in read_bytes(content, name).text.splitlines() if line]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "revised.docx",  # It also has a hidden run, a deletion and a field's code.
            "HEADER Acme Ltd, VAT GB123\nInvoice 17\n"
            "Total 42.50 EUR for first_name * 2 <b> [x] R&D. INSERTED CONTROL FIELDRESULT\n12 Mill Road\n"
            "Eastwick\tTabbed\nItem\tQty\tPrice\nBlue pens\t\t1.50\nA|B second\t2\t3.00\none\ntwo\nAfter the table.\n"
            "FOOTER IBAN GB29",
        ),
        (
            "styled.docx",  # With bold letters and a link in its cells, and a comment.
            "HT1\tHT2\n42.50 it u s 2*3*4 a_b_c\tlink\nmerged\t\tz\nN1 N2\nsee link\nTEXTBOX\nanchor\nbold item\n"
            "bold li\nit head" + "\nSame charge 5.00" * 3,
        ),
        (
            "sheet.xlsx",  # With a hidden row, column and sheet.
            "Order\nOrder 9\nItem\tDate\tPrice\tShare\t\tQty\nPens_x\t2024-03-03\t1234.5\t0.15\t\t3\n"
            "Ink\t\t0.3\t\t\t12345678901234",
        ),
        ("letter.odt", "R&D <x>\na&b\tc"),
        ("sheet.ods", "T\na&b\tc"),
        ("old.xls", "S\nR&D\t4.5"),
    ],
)
def test_office_files(name, text):
    assert lines((FIXTURES / name).read_bytes(), name) == text.splitlines()


def test_slides_go_from_top_to_bottom_and_hidden_ones_are_left_out():
    text = Document.from_file(FIXTURES / "slides.pptx").text
    assert re.search(r"(?s)^Offer 5.*Pens\t1.50.*Top drawn second R&D.*Bottom drawn first.*S9\s+S10", text)
    assert "HIDDEN" not in text


def test_rtf():
    content = (
        rb"{\rtf1\ansi\ansicpg1250{\fonttbl{\f0\fcharset238 Arial;}}{\info{\author No}}{\header Top\par}"
        rb"\f0 Pawe\'b3 owes \u8364?{\b 42}{.50}\par\trowd\cellx1000\cellx2000\intbl Pens\cell 1.50\cell\row}"
    )
    assert lines(content, "saved as.doc") == ["Top", "Paweł owes €42.50", "Pens\t1.50"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.html", PAGE.encode()),
        ("A.HTM", PAGE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.html", PAGE.encode("utf-16")),
        ("a.html", PAGE.replace("<head>", '<head><meta charset="windows-1252">').encode("cp1252")),
        ("a.html", PAGE.encode("ascii", "xmlcharrefreplace")),
        ("export.xls", PAGE.encode()),
    ],
    ids=range(6),
)
def test_html_however_it_was_saved(name, content):
    assert lines(content, name) == PAGE_LINES


def test_plain_text_and_its_encoding():
    text = "Zamówienie złożył Paweł, który mieszka w Łodzi.\nProszę wysłać fakturę.\n"
    for content in (text.encode(), text.replace("\n", "\r\n").encode("utf-16"), codecs.BOM_UTF8 + text.encode()):
        assert Document.from_bytes(content, "a.txt").text == text
    assert Document.from_bytes(text.encode("iso8859-2"), "a.txt", encoding="iso8859-2").text == text
    with pytest.warns(UserWarning, match="a.txt is not Unicode; reading it as cp1250.*encoding="):
        assert Document.from_bytes(text.encode("cp1250"), "a.txt").text == text


@pytest.mark.parametrize("transfer", ["base64", "quoted-printable", "8bit"])
def test_a_mail_shows_its_heading_and_body(transfer):
    message = mail()
    message["From"], message["X-Spam-Score"] = "Café <billing@example.com>", "0"
    message.set_content("Invoice 17 from Café Example.", charset="iso-8859-1", cte=transfer)
    expected = ["From: Café <billing@example.com>", "Subject: Invoice", "Invoice 17 from Café Example."]
    assert lines(message.as_bytes().replace(b"\n", b"\r\n"), "a.eml") == expected


def labelled_mail(charset, body):
    return b"Content-Type: text/plain; charset=%s\r\n\r\n%s" % (charset.encode(), body)


@pytest.mark.parametrize(
    ("charset", "codec", "text"),
    [
        ("iso-8859-1", "cp1252", "It\u2019s 5 € at the café"),
        ("gb2312", "gbk", "朱镕基的发票"),
        ("iso-2022-jp", "iso-2022-jp", "請求書です"),
        ("koi8-r", "koi8-r", "Счёт оплачен"),
        ("us-ascii", "utf-8", "café crème"),
        ("unknown-8bit", "utf-8", "café crème"),
    ],
)
def test_a_mail_is_read_in_the_character_set_that_it_means(charset, codec, text):
    assert lines(labelled_mail(charset, text.encode(codec)), "a.eml") == [text]


@pytest.mark.parametrize(("charset", "cause"), [("utf-8", "not valid text in utf-8"), ("x-new", "x-new, is unknown")])
def test_a_body_that_is_not_in_its_character_set_is_named_and_spoils_no_attachment(charset, cause):
    parts = b"\r\n--b\r\n".join([b"", labelled_mail(charset, b"caf\xe9 au lait"), mail("Rest").as_bytes()])
    contents = read_bytes(b"Content-Type: multipart/mixed; boundary=b\r\n" + parts + b"\r\n--b--\r\n", "a.eml")
    assert contents.text.strip() == "Rest"
    assert [cause in told for _, told in contents.unread] == [True]


@pytest.mark.parametrize("name", ["page.mht", "export.doc", "1699.M1.host"])
def test_a_web_page_saved_as_one_file_under_any_name(name):
    message = mail()
    del message["Subject"]
    message.set_content(PAGE, subtype="html", cte="quoted-printable")
    message.add_related("p {}", subtype="css", disposition="inline", headers=["Content-Location: a.css"])
    assert lines(message.as_bytes(), name) == PAGE_LINES


def test_a_memo_is_no_mail_and_a_mailbox_is_refused():
    memo = "From: Kim\nOrder: 7\nReceived: 3 March"
    assert read_bytes(memo.encode(), "memo.txt").text == memo
    one = b"From kim@example.com Mon Jan  1 00:00:00 2024\n" + mail("Paid").as_bytes() + b"\n"
    assert lines(one, "Inbox") == ["Subject: Invoice", "Paid"]
    with pytest.raises(InputError, match="mailbox of several"):
        read_bytes(one * 2, "Inbox")


def test_a_line_break_in_markup_shows_only_where_a_browser_shows_it():
    page = b"<table><tr><td>\r\n  <p>Oakfield\r\n  Cycles</p>\r\n </td><td>7</td></tr></table><PRE>a\r\nb</PRE>"
    assert lines(page, "word.htm") == ["Oakfield Cycles\t7", "a", "b"]
    assert lines(b'<div style="white-space: pre-wrap">a\nb</div>', "a.html") == ["a", "b"]


def test_a_mail_shows_one_form_of_its_body_without_logo_or_signature():
    message = mail("Your program cannot show this.")
    message.add_alternative(PAGE, subtype="html")
    message.get_payload(1).add_related(picture(scan(), format="PNG"), "image", "png", cid="<logo>")
    message.add_attachment(b"\x30\x82", maintype="application", subtype="pkcs7-signature", filename="smime.p7s")
    contents = read_bytes(message.as_bytes(), "a.eml")
    assert (lines(message.as_bytes(), "a.eml")[1:], contents.pages, contents.unread) == (PAGE_LINES, (), ())


def test_attachments_follow_the_body_and_a_bad_one_spoils_only_itself():
    message = mail("Hello", ("a.pdf", pdf("First")), ("bad.pdf", b"%PDF-1.4"), ("a.pdf", pdf("Second")))
    message.add_attachment(mail("Inner", ("a.pdf", pdf("Third"))))
    contents = read_bytes(message.as_bytes(), "a.eml")
    assert [(page.attachment, contents.text[slice(*page.span)]) for page in contents.pages] == [
        ("a.pdf", "First"),
        ("(2) a.pdf", "Second"),
        ("forwarded.eml/a.pdf", "Third"),
    ]
    assert re.search("(?s)Hello\n\nAttachment: a.pdf\n\nFirst.*Inner", contents.text)
    assert [cause for _, cause in contents.unread] == ["attachment bad.pdf: it is damaged or cut off, or not a PDF"]
    assert read_bytes(message.as_bytes()[:-400], "a.eml").unread[-1][1] == "the e-mail is cut off"


def test_no_converter_fetches_anything(tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("SECRET")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        page = (
            f'<html><link rel="stylesheet" href="{url}"><meta http-equiv="refresh" content="0;url={url}">Text'
            f'<script src="{url}"></script><img src="{url}"><iframe src="{url}"></iframe><object data="{secret}">'
        )
        entities = f'?><!DOCTYPE d [<!ENTITY a SYSTEM "{url}"><!ENTITY b SYSTEM "{secret.as_uri()}">]>'.encode()
        word = (FIXTURES / "styled.docx").read_bytes()
        linked = {"word/_rels/document.xml.rels": lambda part: part.replace(b"http://x.invalid/", url.encode())}
        declared = {"word/document.xml": lambda part: part.replace(b"?>", entities, 1).replace(b"anchor", b"&a;&b;")}
        files = {
            "a.html": page.encode(),
            "a.eml": mail(url, ("a.html", page.encode())).as_bytes(),
            "a.rtf": rb'{\rtf1 Text{\field{\*\fldinst INCLUDEPICTURE "%s" \\d}{\fldrslt }}}' % url.encode(),
            "a.pdf": pdf(lambda canvas: (canvas.drawString(9, 9, "Text"), canvas.linkURL(url, (0, 0, 50, 50)))),
            "linked.docx": rezipped(word, linked),
            "declared.docx": rezipped(word, declared),
        }
        texts = [read_bytes(content, name).text for name, content in files.items()]
        assert all(text and "SECRET" not in text for text in texts)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("name", ["a.html", "a.rtf", "base64.eml", "quoted-printable.eml"])
def test_the_inbox_of_the_public_data(data_dir, name):
    last_line = Document.from_file(data_dir / "inbox" / name).text.splitlines()[-1]
    assert last_line.replace(" & Co", "") == "Invoice 17 from Café Example. Total 42.50 EUR."


def test_an_error_names_the_file(tmp_path):
    with pytest.raises(InputError, match=r"missing\.pdf: No such file"):
        Document.from_file(tmp_path / "missing.pdf")
    with pytest.raises(InputError, match="not a regular file"):
        Document.from_file(tmp_path)
