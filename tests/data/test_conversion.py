"""HTML, PDF and Word files give their text, or one line that says why not. Each test makes its own files."""

import json
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from tiny_models import save_tiny

from fastweights.cli import main
from fastweights.common.errors import InputError
from fastweights.data import conversion, documents, read_document
from fastweights.data.documents import FileSplit, Texts

OLE = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500)
LOCK = b"\x03Ada" + bytes(158)
PICTURE = "BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI"


def pdf(*pages, trailer=""):
    """Each page is a list of lines `(x, y, text)` in 10-point type, or its drawing commands."""
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]/MediaBox[0 0 600 800]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for page in pages:
        if not isinstance(page, str):
            page = "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in page)
        objects += [
            f"<</Type/Page/Parent 2 0 R/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(page)}>>\nstream\n{page}\nendstream",
        ]
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + table + end).encode("cp1252")


def docx(body, **parts):
    """`parts` are other XML files, such as the footnotes, by the name of their root."""
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(content := BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            archive.writestr(f"word/{name}.xml", f'<w:{name} xmlns:w="{namespace}">{xml}</w:{name}>')
        archive.writestr("word/media/image1.png", b"\x89PNG" + bytes(20_000))
    return content.getvalue()


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text_of(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_document(name, **options)


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<title>T</title><style>p{}</style><script>x='<p>'</script><p>b<p>c", "T\n\nb\n\nc"),
        ("<h1> A<br>b</h1><h2> </h2>c<h3>D</h3>", "# A b\n\nc\n\n### D"),
        ("<p>wh<b>ale</b>\r\n  <i> sings </i> &amp;&nbsp;di&shy;ves<!-- no --></p>", "whale sings & dives"),
        ("a<br>b <br> <br>c<div><div>d</div></div>e", "a\nb\n\nc\n\nd\n\ne"),
        ("<ul>\n<li><p>a</p>\n<li>b\n<li></ul>c", "- a\n- b\n\nc"),
        ("<p>a<pre>\n  if <b>x</b>:\n\n\n    y</pre>b", "a\n\n  if x:\n\n\n    y\n\nb"),
        (
            "a<table><tr> <th>N <th>P\n<tr><td><p>A<p>B<td>1<tr><td><td>2</table>b",
            "a\n\nN | P\nA B | 1\n| 2\n\nb",
        ),
        ("<table><tr><td><p>a<p>b</table>", "a\n\nb"),
        (f"<table><tr><td>menu<td><p>{'a' * 1001}<p>b</table>", f"menu\n\n{'a' * 1001}\n\nb"),
        ("<body hidden>a<p hidden>x<p style='DISPLAY: none'>x</p><template>x</template>b", "ab"),
        ("10<sup>2</sup> on the 4<sup>th</sup>", "10^2 on the 4th"),
        ("<font>a" * 3000, "a" * 3000),
    ],
    ids=lambda value: value[:12],
)
def test_html(html, text):
    assert text_of("a.HTM", html) == text + "\n"


@pytest.mark.parametrize(
    ("head", "written", "option"),
    [
        ("", "utf-8", "utf-8"),
        ("", "cp1252", "cp1252"),
        ("<meta charset=utf-8>", "utf-8", "cp1252"),
        ("<meta charset='ISO-8859-1'>", "cp1252", "utf-8"),  # On the web, that name means cp1252.
        ('<meta http-equiv="Content-Type" content="text/html; charset=macintosh">', "mac_roman", "utf-8"),
        ("<meta charset=cp1252>", "utf-8-sig", "utf-8"),
        ("<meta charset=utf-8>", "utf-16", "utf-8"),
    ],
)
def test_html_names_its_own_encoding(head, written, option):
    assert text_of("a.html", f"{head}<p>“Zoë”".encode(written), encoding=option) == "“Zoë”\n"


def test_word():
    cells = ["".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in ("NP", "A1")]
    table = "".join(f"<w:tr>{row}</w:tr>" for row in cells)
    edited = f"<w:del><w:r><w:delText>Oslo</w:delText></w:r></w:del><w:ins>{run('Lima')}</w:ins>"
    body = f'<w:p>{run("Zoë &lt;b&gt; is in ")}{edited}<w:r><w:footnoteReference w:id="2"/></w:r></w:p>'
    notes = f'<w:footnote w:id="2">{paragraph("Since May.")}</w:footnote>'
    end = f'<w:p><w:pPr><w:pStyle w:val="Heading2"/></w:pPr>{run("End")}</w:p>'
    content = docx(f"{body}<w:tbl>{table}</w:tbl>{end}", footnotes=notes)
    assert text_of("a.docx", content) == "Zoë <b> is in Lima[1]\n\nN | P\nA | 1\n\n## End\n\n- Since May.\n"


@pytest.mark.parametrize("step", [12, 23], ids=["single", "double"])
def test_a_pdf_has_paragraphs_at_gaps_and_indents(step):
    lines = [(50, 0, "One é"), (50, 1, "two."), (50, 2.7, "Three"), (50, 3.7, "four."), (65, 4.7, "Five")]
    page = [(x, 700 - row * step, text) for x, row, text in lines]
    assert text_of("a.pdf", pdf(page)) == "One é\ntwo.\n\nThree\nfour.\n\nFive\n"


def test_a_pdf_keeps_its_columns_rows_and_broken_words():
    left = [(50, 700, "An exam-"), (50, 688, "ple of Anglo-"), (50, 676, "Saxon"), (50, 664, "that goes")]
    right = [(320, 700, "on here"), (320, 688, "and over")]
    table = [(50, 700, "Name"), (200, 700, "Port"), (50, 688, "Ada"), (200, 688, "Oslo")]
    assert text_of("a.pdf", pdf(left + right, [(50, 700, "the page.")], table)) == (
        "An example of Anglo-Saxon\nthat goes\non here\nand over\nthe page.\n\nName Port\nAda Oslo\n"
    )


def test_scanned_pages_among_others_are_reported(capsys):
    assert text_of("a.pdf", pdf([(50, 700, "Cover")], "", PICTURE, PICTURE)) == "Cover\n"
    assert "no text on 2 of its pages, first on page 3" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.md", "readme.doc", "~$100.txt"])
def test_other_files_are_read_as_they_are(name):
    assert text_of(name, "# A\r\n\r\n*b* <c> [d](e)") == "# A\n\n*b* <c> [d](e)"


PASSWORD = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]"
BAD = {
    "scan.pdf": (pdf(PICTURE), "may be a scan"),
    "blank.pdf": (pdf(""), "blank or damaged"),
    "secret.pdf": (pdf([(50, 700, "A")], trailer=PASSWORD), "is encrypted"),
    "cut.pdf": (pdf([(50, 700, "A")])[:150], "is damaged"),
    "page.pdf": (b"<html>Not found</html>", "is no PDF"),
    "secret.docx": (OLE + "EncryptedPackage".encode("utf-16-le"), "is encrypted"),
    "old.doc": (OLE, "old .doc format"),
    "renamed.docx": (OLE, "old .doc format"),
    "cut.docx": (docx(paragraph("A"))[:-30], "is damaged"),
    "unclosed.docx": (docx("<w:p>"), "is damaged"),
    "blank.docx": (docx("<w:p/>"), "has no text"),
    "~$report.docx": (LOCK, "lock file"),
    "app.html": (b"<script>render()</script>", "has no text"),
    "wrong.html": (b"<meta charset=utf-8>caf\xe9", "declares the encoding utf-8"),
    "undeclared.html": (b"<p>caf\xe9", "--encoding"),
    "wide.html": ("<p>a".encode("utf-16-le"), "--encoding"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files(name, refused):
    Path(name).write_bytes(BAD[name][0])
    refused(["read", name, "--memory", "memory"], name, BAD[name][1])


GOOD = {"a.html": b"<p>Web", "b.pdf": pdf([(50, 700, "Print")]), "c.docx": docx(paragraph("Word"))}


@pytest.fixture
def folder():
    Path("files").mkdir()
    for name, content in GOOD.items():
        Path("files", name).write_bytes(content)
    return "files"


@pytest.mark.parametrize(
    ("name", "module"), [("a.html", "w3lib.encoding"), ("b.pdf", "pypdfium2"), ("c.docx", "mammoth")]
)
def test_a_missing_extra(name, module, folder, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    refused(["train", f"files/{name}", "--out", "run"], name, "fastweights[documents]")


def test_the_limits_are_on_what_is_unpacked(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_MARKUP_BYTES", 2000)
    assert text_of("pictures.docx", docx(paragraph("A"))) == "A\n"
    bomb, long = docx(paragraph("A" * 2000)), pdf([(50, 700 - 12 * n, "A" * 70) for n in range(30)])
    assert len(bomb) < 2000
    for name, content in {"a.docx": bomb, "a.pdf": long, "a.html": "a" * 2001}.items():
        with pytest.raises(InputError, match=r"too large to convert \(over 0.002 MB"):
            text_of(name, content)


def test_a_folder_with_an_open_document(folder, capsys):
    Path("files/~$c.docx").write_bytes(LOCK)
    assert list(map("".join, Texts([folder]).documents())) == ["Web\n", "Print\n", "Word\n"]
    assert "~$c.docx is left out, as it is Word's lock file" in capsys.readouterr().err


@pytest.fixture
def converted(monkeypatch):
    """The name of each file as it is converted."""
    names = []
    monkeypatch.setattr(
        documents,
        "convert",
        lambda path, encoding: names.append(path.name) or conversion.convert(path, encoding),
    )
    return names


def test_training_converts_each_file_once(folder, converted):
    split = FileSplit.plan(Texts([folder]), Texts(["files/b.pdf"]), 0.1, Path("run"))
    pieces = [(held_out, piece.text) for held_out, piece in split.pieces()]
    assert pieces == [(False, "Web\n"), (False, "Word\n"), (True, "Print\n")]
    assert sorted(converted) == list(GOOD)


def test_eval_converts_each_file_once(folder, converted):
    assert main(["eval", "perplexity", str(save_tiny("model")), folder, "--out", "out"]) == 0
    assert json.loads(Path("out/perplexity.json").read_bytes())["documents"] == 3
    assert converted == list(GOOD)


def test_html_that_was_learned_with_its_markup_keeps_it(folder, converted):
    Path("files/d.html").write_text("<p>New")
    texts = Texts([folder]).outside(Path("memory")).as_learned(lambda text: text == "<p>Web").checked()
    assert list(map(texts.text, texts.files)) == ["<p>Web", "Print\n", "Word\n", "New\n"]
    assert converted == ["b.pdf", "c.docx", "d.html"]
    assert Texts([folder], plain=True).text(Path("files/d.html")) == "<p>New"
