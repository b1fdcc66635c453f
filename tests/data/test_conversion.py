"""HTML, PDF and Word files give their text, or one line that says why not. Each test makes its own files."""

import json
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from tiny_models import save_tiny

from fastweights.cli import main
from fastweights.common.errors import InputError
from fastweights.data import conversion, documents, read_document
from fastweights.data.conversion import shared
from fastweights.data.documents import FileSplit, Texts

OLE = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500)
LOCK = b"\x03Ada" + bytes(158)
PICTURE = "BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI"


def pdf(*pages, trailer="", notes=(), letters=""):
    """Each page is a list of lines `(x, y, text)` in 10-point type, or its drawing commands.

    `notes` are the annotations of each page, and `letters` say what the font's codes stand for.
    """
    end = 4 + 2 * len(pages)
    listed = " ".join(f"{end + 1 + number} 0 R" for number in range(len(notes)))
    letters = letters and f"begincmap 9 beginbfchar {letters} endbfchar endcmap".replace(
        "9", str(letters.count("<") // 2), 1
    )
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{listed}]>>>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]/MediaBox[0 0 600 800]>>",
        f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding/ToUnicode {end} 0 R>>",
    ]
    for page in pages:
        if not isinstance(page, str):
            page = "\n".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET" for x, y, text in page)
        objects += [
            f"<</Type/Page/Parent 2 0 R/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
            f"/Annots[{listed}]>>",
            f"<</Length {len(page)}>>\nstream\n{page}\nendstream",
        ]
    objects += [f"<</Length {len(letters)}>>\nstream\n{letters}\nendstream", *(f"<<{x}>>" for x in notes)]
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


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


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
        ("<title>T</title><style>p{}</style><script>x='<p>'</script><p>b<p>c", "# T\n\nb\n\nc"),
        ("<title>T</title><h1> T </h1>", "# T"),
        ("<title>Site</title><h1>T</h1>", "Site\n\n# T"),
        (
            "<dl>x<dt>4\n a<dt>5<dd><p>b<p>c<dd>d</dd><div><dt>6<dd>e</div></dl>",
            "x\n\n4 a, 5\n\n: b\n\nc\n\nd\n\n6\n\n: e",
        ),
        ("<dl><dt>a<dd><dt>b<dd>c</dl>", "a\n\n:\n\nb\n\n: c"),
        ("<h2>A</h2><div class=note><h3>Note</h3>b</div>c", "## A\n\nNote\n\nb\n\nc"),
        ("<code>--to\n\t\t <b>FILE</b></code>", "`--to FILE`"),
        ("<h1> A<br>b</h1><h2> </h2>c<h3>D</h3>", "# A b\n\nc\n\n### D"),
        ("<p>wh<b>ale</b>\r\n  <i> sings </i> &amp;&nbsp;di&shy;ves<!-- no --></p>", "whale sings & dives"),
        ("a<br>b <br> <br>c<div><div>d</div></div>e", "a\nb\n\nc\n\nd\n\ne"),
        ("<ul>\n<li>a\n<li>b\n</ul>c", "- a\n- b\n\nc"),
        ("<ol start=4><li>a<li>b</ol>", "4. a\n5. b"),
        ("<ol reversed><li>a<ol type=I start=49><li>x</ol><li value=7>b</ol>", "- 2. a\n  - XLIX. x\n- 7. b"),
        ("<ol style='list-style: lower-alpha' start=26><li>a<li>b</ol>", "- z. a\n- aa. b"),
        ("<p># a<pre>\n# if <b>x</b>:\n    y</pre>b", "\\# a\n\n```\n# if x:\n    y\n```\n\nb"),
        (
            "<table><tr> <th>N <th>P\n<tr><td><p>A<p>B<td>1|2<tr><td><td>2</table>",
            "| N | P |\n| --- | --- |\n| A B | 1\\|2 |\n|  | 2 |",
        ),
        (
            "<table><tr><th>A<th>B<th>C<tr><td rowspan=0>a<td>b<td rowspan=2>c<tr><td>d<tr><td>e<td>f",
            "A | B | C\n--- | --- | ---\na | b | c\na | d | c\na | e | f",
        ),
        ("<table><tr><td><p>a<p>b</table>", "a\n\nb"),
        (f"<table><tr><td>menu<td><p>{'a' * 1001}<p>b</table>", f"menu\n\n{'a' * 1001}\n\nb"),
        ("<table><tr><td>menu<td><h1>A</h1><p>b</table>", "menu\n\n# A\n\nb"),
        (
            "<body hidden>a<p hidden>x<b hidden>x</b><p style='DISPLAY: none'>x</p><template>x</template>b",
            "ab",
        ),
        ("10<sup>2</sup> 10<sup>-<b>3</b></sup> 4<sup>th</sup> 2<sup>n+1</sup>", "10^2 10^-3 4th 2^(n+1)"),
        ("x<sup>2</sup>y CO<sub>2</sub> 101<sub>2</sub> x<sub>i</sub>", "x^(2)y CO2 101_2 x_i"),
        ("1<sup>1</sup>/<sub>2</sub> 10<sup>10<sup>2</sup></sup>", "1 1/2 10^(10^2)"),
        ("<span style='display:block'>10</span>20", "10 20"),
        ("<table border=0><tr><td colspan=2>T<tr><td>a<td>b", "| T | |\n| --- | --- |\n| a | b |"),
        ("<style>.c{vertical-align:super}</style>10<span class=c>3</span>", "10^3"),
        (
            "<del>30</del><ins>60</ins> <s>8<b>0</b> </s>7 <i style='text-decoration:line-through'>5</i>",
            "~~30~~60 ~~80~~ 7 ~~5~~",
        ),
        ("<form><input type=checkbox checked>A<input type=radio>B<input value=C></form>", "☒ A ☐ B C"),
        ("<select><option>A<option selected>B</select><input type=password value=x>", "B"),
        ("<title/><script src='a.js'/><p>a<br/>b<textarea/>c", "a\nbc"),
        ("<a href='http://a.org'>a_b*c</a> <ruby>漢<rt>kan</rt></ruby><img alt=x src=y>", "a_b*c 漢"),
        (
            "<nav><a href=a.html>A</a> <a href=//b.org:80>B</a></nav><a href=c.html>C</a>",
            "[A](a.html) B\n\nC",
        ),
        ("<div>a" * 3000, "\n\n".join("a" * 3000)),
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
    content = docx(f"{body}<w:tbl>{table}</w:tbl>{end}", footnotes=notes, styles=STYLES)
    assert text_of(
        "a.docx",
        content,
    ) == ("Zoë <b> is in Lima[^1]\n\nN | P\n--- | ---\nA | 1\n\n## End\n\n[^1]: Since May.\n")


def field(kind):
    start = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{kind}</w:ffData></w:fldChar></w:r>'
    return start + '<w:r><w:fldChar w:fldCharType="end"/></w:r>'


RAISED = '<w:vertAlign w:val="superscript"/>'
STYLES = (
    '<w:style w:type="character" w:styleId="Hidden"><w:rPr><w:vanish/></w:rPr></w:style>'
    '<w:style w:type="character" w:styleId="Hint"><w:basedOn w:val="Hidden"/></w:style>'
    '<w:style w:type="paragraph" w:styleId="Heading2"><w:name w:val="heading 2"/></w:style>'
)


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (run(10) + run("-", RAISED) + run(3, RAISED), "10^-3"),
        (run(10) + run(3, '<w:position w:val="8"/>'), "10^3"),
        (run(30, "<w:strike/>") + run(60, '<w:strike w:val="0"/>') + run(1, "<w:dstrike/>"), "~~30~~60~~1~~"),
        (run("one") + '<w:r><w:br w:type="page"/></w:r>' + run("two"), "one\ntwo"),
        (f'<w:fldSimple w:instr="MERGEFIELD Rent">{run(940)}</w:fldSimple>', "940"),
        (f"<w:r><w:ruby><w:rt>{run('kan')}</w:rt><w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>", "漢"),
        (run("a") + run("x", "<w:vanish/>") + run("x", '<w:rStyle w:val="Hint"/>'), "a"),
        (run("a", '<w:rStyle w:val="Hint"/><w:vanish w:val="false"/>'), "a"),
        (field("<w:checkBox><w:checked/></w:checkBox>") + field("<w:checkBox/>"), "☒☐"),
        (
            field(
                '<w:ddList><w:result w:val="1"/><w:listEntry w:val="A"/><w:listEntry w:val="B"/></w:ddList>'
            ),
            "B",
        ),
        (
            run(5) + '<w:r><w:noBreakHyphen/><w:t>9 </w:t><w:sym w:font="Symbol" w:char="F06D"/></w:r>',
            "5-9 μ",
        ),
        (run("wh", "<w:b/>") + run(r"ale _a_ b*c [d] $5 $6 C:\e"), r"whale _a_ b*c [d] $5 $6 C:\e"),
    ],
    ids=lambda value: value[-12:],
)
def test_word_as_it_is_seen(runs, text):
    assert text_of("a.docx", docx(f"<w:p>{runs}</w:p>", styles=STYLES)) == text + "\n"


def test_word_keeps_its_lists_numbers():
    item = '<w:p><w:pPr><w:numPr><w:ilvl w:val="{}"/><w:numId w:val="1"/></w:numPr></w:pPr>{}</w:p>'.format
    level = '<w:lvl w:ilvl="{}"><w:numFmt w:val="decimal"/><w:lvlText w:val="{}"/></w:lvl>'.format
    numbering = (
        f'<w:abstractNum w:abstractNumId="0">{level(0, "%1.")}{level(1, "%1.%2")}</w:abstractNum>'
        '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    )
    body = item(0, run("A")) + paragraph("B") + item(0, run("C")) + item(1, run("D"))
    assert text_of("a.docx", docx(body, numbering=numbering)) == "1. A\n\nB\n\n2. C\n\n   - 2.1 D\n"


def test_word_repeats_a_merged_cell():
    cell = "<w:tc><w:tcPr>{}</w:tcPr>{}</w:tc>".format
    first = cell('<w:vMerge w:val="restart"/>', paragraph("Oslo")) + cell("", paragraph("Rope"))
    second = cell("<w:vMerge/>", "<w:p/>") + cell("", paragraph("Tar") + paragraph("oil"))
    text = text_of("a.docx", docx(f"<w:tbl><w:tr>{first}</w:tr><w:tr>{second}</w:tr></w:tbl>"))
    assert text == "Oslo | Rope\n--- | ---\nOslo | Tar oil\n"


def shown(commands, at="50 700"):
    return f"BT /F 10 Tf 12 TL {at} Td {commands} ET "


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (shown("(10) Tj /F 7 Tf 4 Ts (-3) Tj /F 10 Tf 0 Ts ( g) Tj"), "10^-3 g"),
        ("0 1 -1 0 800 0 cm " + shown("(a 10) Tj /F 7 Tf 4 Ts (6) Tj", "50 400"), "a 10^6"),
        (shown("(101) Tj /F 7 Tf -2 Ts (2) Tj"), "101_2"),
        (shown("(3) Tj /F 7 Tf 4 Ts (1) Tj -3 Ts [556 (4)] TJ"), "3 1/4"),
        (shown("[(caf) -111 (´) 444 (e gar) -80 (¸) 413 (con, x^2 `a`)] TJ"), "café garçon, x^2 `a`"),
        (shown("(3060 days) Tj") + "50 702.7 11 .5 re f 64 698 20 .5 re f", "~~30~~60 days"),
        (
            shown("(a cost-plus fee, cost-) Tj (plus vaca-) ' (tion, 10-) ' (20, full-) ' (time) '"),
            "a cost-plus fee, cost-plus vacation, 10-20, full-time",
        ),
        (shown("(pre-) Tj (and post-war) '"), "pre-\nand post-war"),
        (
            shown("/F 16 Tf (Rent) Tj") + shown("(It is due monthly.) Tj (# one) '", "50 670"),
            "# Rent\n\nIt is due monthly.\n\\# one",
        ),
        ([(50, 700, "1."), (80, 700, "Drain"), (50, 688, "2."), (80, 688, "Fill")], "1. Drain\n2. Fill"),
        (
            [
                (50, 700, "A"),
                (99, 700, "B"),
                (150, 700, "C"),
                (50, 685, "a"),
                (99, 685, "exam-"),
                (99, 673, "ple"),
                (150, 685, "1"),
                (50, 658, "b"),
                (150, 658, "2"),
                (150, 646, "kg"),
            ],
            "A | B | C\n--- | --- | ---\na | example | 1\nb | | 2 kg",
        ),
        (shown("(10 20) Tj (30 40) '") + "62 680 .5 30 re f", "10 | 20\n--- | ---\n30 | 40"),
    ],
    ids=range(12),
)
def test_a_pdf_as_it_is_seen(page, text):
    assert text_of("a.pdf", pdf(page)) == text + "\n"


@pytest.mark.parametrize("ligature", ["06440627", "FEFB"])
def test_an_arabic_ligature_keeps_its_order(ligature):
    content = pdf([(50, 700, "ABC")], letters=f"<41> <0645> <42> <{ligature}> <43> <0633>")
    assert text_of("a.pdf", content) == "سلام\n"


def test_a_pdf_form_has_its_values_beside_their_labels():
    box = "/Subtype/Widget/FT/Btn/T({0})/Rect[50 {0} 60 {1}]/AP<</N<</Yes 3 0 R>>>>{2}".format
    notes = [
        box(658, 668, "/V/Yes/AS/Yes"),
        box(638, 648, "/V/Off/AS/Off"),
        box(618, 628, "/V/Yes"),
        "/Subtype/Widget/FT/Tx/T(a)/V(Ada)/Rect[80 695 200 712]",
        "/Subtype/Widget/FT/Tx/T(b)/V(hidden)/F 2/Rect[80 695 200 712]",
        "/Subtype/Widget/FT/Ch/Ff 131072/T(c)/V(no)/Opt[[(no)(Norway)]]/Rect[80 675 200 692]",
        "/Subtype/FreeText/Contents(Typed)/Rect[50 500 200 515]",
    ]
    page = [(50, 700, "Name:"), (50, 680, "Land:"), (64, 660, "Cat"), (64, 640, "Dog"), (64, 620, "Eel")]
    text = text_of("a.pdf", pdf(page, notes=notes))
    assert text == "Name: Ada\nLand: Norway\n☒ Cat\n☐ Dog\n☒ Eel\n\nTyped\n"


@pytest.mark.parametrize("written", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("option", ["utf-8", "cp1252", "utf-16"])
def test_a_byte_order_mark_decides(written, option):
    assert text_of("a.txt", "\ufeffZoë\r\n".encode(written), encoding=option) == "Zoë\n"
    assert text_of("a.jsonl", '\ufeff{"text": "Zoë"}'.encode(written), encoding=option) == "Zoë"


@pytest.mark.parametrize("name", ["a.html", "a.txt"])
def test_utf_16_does_not_garble_an_unmarked_file(name):
    with pytest.raises(InputError, match="is not UTF-16"):
        text_of(name, "<p>Ferry", encoding="utf-16")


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
        "An example of Anglo-Saxon\nthat goes\non here\nand over\nthe page.\n\n"
        "Name | Port\n--- | ---\nAda | Oslo\n"
    )


def test_a_running_head_and_a_page_number_break_no_sentence():
    pages = [(1, "Fees are due in"), (2, "full by May."), (3, "The end.")]
    content = pdf(*([(50, 760, "Rules"), (50, 700, text), (50, 40, f"Page {n}")] for n, text in pages))
    assert text_of("a.pdf", content).startswith("Rules\n\nFees are due in\nfull by May.\n\nPage 1\n\nRules\n")


def test_scanned_pages_among_others_are_reported(capsys):
    assert text_of("a.pdf", pdf([(50, 700, "Cover")], "", PICTURE, PICTURE)) == "Cover\n"
    assert "no text on 2 of its pages, first on page 3" in capsys.readouterr().err


def test_emails_and_notebooks_are_decoded():
    mail = "Subject: Hi\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n=C3=85se le=\r\nft.\r\n"
    assert text_of("a.EML", mail) == "# Hi\n\n\nÅse left.\n"
    cells = [{"cell_type": "code", "source": ["2 + 2"], "outputs": [{"text": "4\ud83d"}]}]
    assert text_of("a.ipynb", json.dumps({"cells": cells})) == "```\n2 + 2\n\n4?\n```"
    assert Texts(["a.ipynb"], plain=True).text(Path("a.ipynb")).startswith('{"cells"')


@pytest.mark.parametrize("name", ["a.md", "a.ipynb", "readme.doc", "~$100.txt"])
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
    "wrapper.docx": (docx(paragraph("A") + "<w:altChunk/>"), "embedded file"),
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
    ("name", "module"), [("a.html", "w3lib.encoding"), ("b.pdf", "pypdfium2"), ("c.docx", "anydoc")]
)
def test_a_missing_extra(name, module, folder, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for kind in ("html", "pdf", "word"):
        monkeypatch.delitem(sys.modules, f"{conversion.__name__}.{kind}", raising=False)
    refused(["train", f"files/{name}", "--out", "run"], name, "fastweights[documents]")


def test_reading_documents_needs_no_torch(folder):
    code = (
        f"import sys, fastweights as fw; [fw.data.read_document('files/' + name) for name in {list(GOOD)}];"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_limits_are_on_what_is_unpacked(monkeypatch):
    monkeypatch.setattr(shared, "MAX_MARKUP_BYTES", 2000)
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


def test_a_memory_takes_a_file_that_converts_otherwise_for_an_edited_one(folder, monkeypatch, capsys):
    read = ["read", "files/a.html", "--memory", "memory", "--no-plot"]
    with monkeypatch.context() as patch:
        patch.setattr(documents, "convert", lambda path, encoding: "An earlier layout\n")
        assert main([*read, "--model", str(save_tiny("model")), "--window", "24", "--kind", "mlps"]) == 0
    Path("saved.txt").write_text("An earlier layout\n")
    assert main(["revisions", "verify", "saved.txt", "--memory", "memory"]) == 0
    assert main(read) == 0
    assert "in place of its earlier text" in capsys.readouterr().out


def test_html_that_was_learned_with_its_markup_keeps_it(folder, converted):
    Path("files/d.html").write_text("<p>New")
    texts = Texts([folder]).outside(Path("memory")).as_learned(lambda text: text == "<p>Web").checked()
    assert list(map(texts.text, texts.files)) == ["<p>Web", "Print\n", "Word\n", "New\n"]
    assert converted == ["b.pdf", "c.docx", "d.html"]
    assert Texts([folder], plain=True).text(Path("files/d.html")) == "<p>New"
