"""Word files as Markdown, through anydoc.

First we rewrite, as plain runs of text, what a reader sees and that library would lose.
"""

import re
import zipfile
from copy import deepcopy
from io import BytesIO
from pathlib import Path

import anydoc
from lxml import etree
from lxml.etree import _Element as Element

from fastweights.common.errors import InputError, first_line
from fastweights.data.conversion import shared
from fastweights.data.conversion.shared import BOXES, LOWERED, RAISED, STRUCK

_EMPTY_HEADER = re.compile(r"(?m)^\|(?: +\|)+\n(\| --- .*\n)(\|.*\n)")
# Outside code and equations, a backslash that only keeps Markdown from seeing emphasis, a link or a line end.
_ESCAPE = re.compile(r"(?ms)(^```.*?^```|`[^`\n]+`|\$[^$\n]+\$)|\\([\\*_\[\]<>&$~!`\n])")


def markdown(path: Path) -> str:
    if (content := path.read_bytes()).startswith(shared.OLE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise InputError(f"{path} {shared.ENCRYPTED}")
        raise InputError(f"{path} is in Word's old .doc format; save it as .docx")
    try:
        text = anydoc.to_markdown_bytes(_rewritten(path, content), "docx")
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, lxml and anydoc each raise their own kinds.
        raise InputError(
            f"{path} is damaged, or is no Word file ({first_line(error)}); {shared.DAMAGED}"
        ) from None
    text = _EMPTY_HEADER.sub(r"\2\1", text + "\n")  # Few authors mark a table's first row as its header.
    return _ESCAPE.sub(lambda match: match[1] or match[2], re.sub(r"(?<!\\)<br>", " ", text))


def _rewritten(path: Path, content: bytes) -> bytes:
    """The file with only its markup, rewritten."""
    parser = etree.XMLParser(resolve_entities=False)
    with zipfile.ZipFile(BytesIO(content)) as source, zipfile.ZipFile(result := BytesIO(), "w") as target:
        parts = [part for part in source.infolist() if part.filename.lower().endswith((".xml", ".rels"))]
        # `zipfile` yields no more than a part's stated size.
        shared.check_size(path, sum(part.file_size for part in parts), " of unpacked markup")
        names = [part.filename for part in parts if not part.filename.startswith(("customXml", "docProps"))]
        roots = {name: etree.fromstring(source.read(name), parser) for name in names}
        styles = {
            style.get(_name(style, "styleId")): style
            for root in roots.values()
            for style in root.iterfind("{*}style")
        }
        for root in roots.values():
            if etree.QName(root).localname in ("document", "footnotes", "endnotes"):
                if root.find(".//{*}altChunk") is not None:
                    raise InputError(
                        f"{path} has text in an embedded file; open it in Word and save it again"
                    )
                _rewrite(root, styles)
        for name, root in roots.items():
            # Emphasis would split words with asterisks. Struck text has our marks by now.
            unwanted = (_name(root, tag) for tag in ("b", "i", "strike", "dstrike", "bookmarkStart"))
            etree.strip_elements(root, *unwanted, "{*}docPr")  # docPr is a picture's description.
            target.writestr(name, etree.tostring(root, encoding="utf-8"))
    return result.getvalue()


def _name(element: Element, name: str) -> str:
    """`name` in the namespace of `element`. Word's strict format has another than its usual one."""
    return element.tag[: element.tag.find("}") + 1] + name


def _value(element: Element, path: str) -> str | None:
    """The setting at `path`: None if it is absent, "" if it is off, and "1" if it has no value."""
    if (found := element.find("/".join("{*}" + name for name in path.split("/")))) is None:
        return None
    return "" if (value := found.get(_name(found, "val"), "1")) in ("0", "false", "off") else value


def _settings(owner: Element) -> dict[str, str]:
    """Those of a run's or a style's own settings that change how its text reads."""
    if (properties := owner.find("{*}rPr")) is None:
        return {}
    tags = ("vanish", "strike", "dstrike", "vertAlign", "position", "rStyle")
    present = (
        etree.QName(each).localname for each in properties.iterchildren(*("{*}" + tag for tag in tags))
    )
    return {tag: _value(properties, tag) or "" for tag in present}


def _rewrite(root: Element, styles: dict[str, Element]) -> None:
    def inherited(name: str | None, depth: int = 0) -> dict[str, str]:
        if (style := styles.get(name or "")) is None or depth > 20:  # Styles may form a cycle.
            return {}
        return inherited(_value(style, "basedOn"), depth + 1) | _settings(style)

    by_style, text_tag = {name: inherited(name) for name in styles}, _name(root, "t")
    for ruby in list(root.iter("{*}ruby")):  # The base text stays, without its pronunciation.
        for run in ruby.findall("{*}rubyBase/{*}r"):
            ruby.getparent().addprevious(run)
        ruby.clear()
    etree.strip_tags(root, _name(root, "hyperlink"), _name(root, "fldSimple"))
    etree.strip_elements(root, _name(root, "instrText"))  # A field is then its text alone, and never a link.
    for node in list(root.iter("{*}noBreakHyphen", "{*}ptab", "{*}sym")):
        node.text, node.tag = _character(node), text_tag
    for field in list(root.iter("{*}ffData")):
        etree.SubElement(run := etree.Element(_name(root, "r")), text_tag).text = _choice(field)
        field.getparent().getparent().addprevious(run)
    for paragraph in list(root.iter(_name(root, "p"))):
        base = by_style.get(_value(paragraph, "pPr/pStyle") or "", {})
        for run in list(paragraph.iter(_name(root, "r"))):
            if (own := _settings(run)) or base:
                _mark(run, base | by_style.get(own.get("rStyle", ""), {}) | own)
    for table in root.iter("{*}tbl"):
        _repeat_merged_cells(table)


def _character(node: Element) -> str:
    if not (code := node.get(_name(node, "char"))):
        return "-" if node.tag.endswith("Hyphen") else " "
    return shared.symbol(node.get(_name(node, "font"), ""), chr(int(code, 16)))


def _choice(field: Element) -> str:
    """What a form's check box or list shows. The text of any other field is in the runs after it."""
    if (box := field.find("{*}checkBox")) is not None:
        checked = _value(box, "checked")
        return BOXES[bool(_value(box, "default") if checked is None else checked)]
    entries = [entry.get(_name(entry, "val")) for entry in field.iter("{*}listEntry")]
    return "".join(entries[int(_value(field, "ddList/result") or 0) :][:1])


def _mark(run: Element, settings: dict[str, str]) -> None:
    marks = {"superscript": RAISED, "subscript": LOWERED}.get(settings.get("vertAlign", ""), "")
    shift = re.match(r"(-?)([4-9]|\d\d)", settings.get("position", ""))  # In half-points.
    if shift and not marks and len(run.findtext("{*}t", "")) < 8:  # A longer text is only being aligned.
        marks = LOWERED if shift[1] else RAISED
    marks += STRUCK if settings.get("strike") or settings.get("dstrike") else ""
    if settings.get("vanish"):
        run[:] = run.findall("{*}fldChar")  # A field's ends must still pair up.
    for text in run.iterfind("{*}t"):
        if marks and text.text and text.text[0] not in marks:  # A text box's runs are in two paragraphs.
            text.text = marks + text.text + marks[::-1]


def _repeat_merged_cells(table: Element) -> None:
    """Gives each row a copy of the cells that reach into it, so that a row can be read alone."""
    above: dict[int, Element] = {}
    for row in table.iterfind("{*}tr"):
        column = int(_value(row, "trPr/gridBefore") or 0)
        for cell in row.findall("{*}tc"):
            if _value(cell, "tcPr/vMerge") in (None, "restart"):
                above[column] = cell
            elif column in above:
                # A copy of a numbered paragraph would take the next number.
                cell.extend(deepcopy(p) for p in above[column].iterfind("{*}p") if not _value(p, "pPr/numPr"))
            column += int(_value(cell, "tcPr/gridSpan") or 1)
    for merge in table.findall("{*}tr/{*}tc/{*}tcPr/{*}vMerge"):
        merge.getparent().remove(merge)
