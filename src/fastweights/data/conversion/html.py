"""HTML as Markdown. Lexbor parses it as a browser does, and html-to-markdown lays it out.

In between, we write into the tree what a reader sees and that library would lose.
"""

import re
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError
from w3lib.encoding import html_body_declared_encoding

from fastweights.common.errors import InputError
from fastweights.common.files import open_text
from fastweights.data.conversion.shared import BOXES, LOWERED, RAISED, STRUCK, check_size

_UNSEEN = (
    "script, style, template, noscript, noembed, noframes, iframe, svg, img, datalist, rp, rt, "
    "dialog:not([open]), "
    "input[type=hidden i], input[type=password i], body [hidden]:not([hidden=until-found])"
)
# The tags that give each mark, and the style that does.
_MARKS = {
    RAISED: ("sup", r"vertical-align\s*:\s*super"),
    LOWERED: ("sub", r"vertical-align\s*:\s*sub"),
    STRUCK: ("s, del, strike", r"text-decoration[^;]*line-through"),
}
_OPTIONS = ConversionOptions(
    preprocessing=PreprocessingOptions(enabled=False),  # It guesses what is not content, such as any form.
    strip_tags=["b", "strong", "i", "em", "u", "ins", "mark", "var", "dfn", "cite", "abbr", "sup", "sub"],
    extract_metadata=False,
    compact_tables=True,
    bullets="-",
)
# A heading in such a box would otherwise head all that follows the box.
_BOXED_HEADINGS = (
    ":is(aside, dd, .admonition, .note, .tip, .important, .caution, .warning) :is(h2, h3, h4, h5, h6)"
)
_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style|textarea)\b[^<>]*(?<!/)>.*?(?:</\1|\Z)|<(/?)([a-z][\w:-]*+)[^<>]*+>",
    re.IGNORECASE | re.DOTALL,
)
_NEEDS_NO_END = re.compile(
    "area|base|br|col|embed|hr|img|input|link|meta|source|wbr|p|li|d[dt]|t[dhr]|option"
)
_MAX_NESTING, _MAX_CELL_CHARACTERS = 100, 1000


def markdown(path: Path, encoding: str) -> str:
    tree = LexborHTMLParser(_closed(_decoded(path, encoding)))
    _mark(tree)
    hidden = [node for node in tree.css("body [style]") if _has_style(node, r"display\s*:\s*none")]
    for node in [*hidden, *tree.css(_UNSEEN)]:
        node.decompose(recursive=False)
    for node in tree.css("body span[style]"):
        if _has_style(node, r"display\s*:\s*(block|flex|grid|table)"):
            node.insert_before(" ")
            node.insert_after(" ")
    # A menu keeps its links within the site, by which `passages` knows it.
    for link in tree.css("a:not(:is(nav, [role=navigation]) [href]), a[href*=':']"):
        link.unwrap(delete_empty=True)
    _write_fields(tree)
    for node in tree.css(":is(code, dt):not(pre *, :has(pre))"):
        for text in [each for each in node.traverse(True) if "\n" in (each.text_content or "")]:
            text.replace_with(re.sub(r"\s+", " ", text.text_content or ""))
    # These copy nodes, so inner ones come first.
    for node in reversed(tree.css(_BOXED_HEADINGS)):
        _replace(node, "p", node.inner_html or "")
    for node in reversed(tree.css("dl:has(dt ~ dd)")):
        _write_definitions(node)
    for node in reversed(tree.css("ol:is([type], [reversed], [style*=list-style], :has(> li[value]))")):
        _write_numbers(node)
    for node in reversed(tree.css("table:has([rowspan])")):
        _repeat_spanning_cells(path, node)
    for node in reversed(tree.css("table")):
        _open_layout_table(node)
    title = ""  # The page's title is its heading if it has no other, and is left out if it repeats that.
    heading = " ".join(h1.text().split()) if (h1 := tree.css_first("h1")) else ""
    if (own := tree.css_first("head > title")) and " ".join(own.text().split()) != heading:
        title = f"<p>{own.inner_html}</p>" if heading else f"<h1>{own.inner_html}</h1>"
    result = convert(title + ((tree.body and tree.body.inner_html) or ""), _OPTIONS)
    if result.warnings:  # It has left something out.
        raise InputError(f"{path} cannot be converted whole ({result.warnings[0].message}); save it as text")
    return re.sub(r" +$", "", result.content or "", flags=re.MULTILINE)


def _decoded(path: Path, encoding: str) -> str:
    """As in a browser, a byte-order mark comes first, and then what the page declares."""
    declared = html_body_declared_encoding(path.read_bytes())
    with suppress(UnicodeError, LookupError), open_text(path, declared or encoding) as file:
        if "\0" not in (html := file.read()):
            return html
    if declared:
        raise InputError(f"{path} declares the encoding {declared}, but is in another; correct its <meta>")
    raise UnicodeError


def _closed(html: str) -> str:
    """Ends XHTML's empty elements, and elements that nest too deep.

    To HTML's parser, all that follows <script/> is a script. And its time grows as the square of the depth.
    """
    depths = Counter[str]()

    def closed(tag: re.Match[str]) -> str:
        if not tag[3] or _NEEDS_NO_END.fullmatch(name := tag[3].lower()):
            return tag[0]
        if tag[0].endswith("/>"):
            return f"{tag[0][:-2]}></{name}>"
        if not tag[2] and depths[name] == _MAX_NESTING:
            return f"</{name}>{tag[0]}"
        depths[name] = max(0, depths[name] + (-1 if tag[2] else 1))
        return tag[0]

    return _TAG.sub(closed, html)


def _has_style(node: LexborNode, style: str) -> bool:
    return bool(re.search(style, node.attributes.get("style") or "", re.IGNORECASE))


def _mark(tree: LexborHTMLParser) -> None:
    """Word processors export such styles as rules of the page's own style sheet."""
    sheet = re.sub(r"(?s)/\*.*?(?:\*/|\Z)", "", "".join(node.text() for node in tree.css("style")))
    rules = re.findall(r"(?<![^{}])([^{}]++)\{([^{}]*+)\}", sheet)
    for node in tree.css("sup sup, sub sub"):
        node.insert_before("^" if node.tag == "sup" else "_")
    for mark, (tags, style) in _MARKS.items():
        nodes = tree.css(tags) + [node for node in tree.css("[style]") if _has_style(node, style)]
        for selector in (selector for selector, rule in rules if re.search(style, rule)):
            with suppress(SelectolaxError):
                nodes += tree.css(selector)
        texts = {text.mem_id: text for node in nodes for text in node.traverse(True) if text.is_text_node}
        for text in texts.values():
            if (text.text_content or "").strip():
                text.insert_before(mark)
                text.insert_after(mark)
    tree.unwrap_tags(["s", "del", "strike"])


def _write_fields(tree: LexborHTMLParser) -> None:
    for node in tree.css("input, select"):
        value = node.attributes.get("value") or ""
        if node.tag == "select":
            value = ", ".join(option.text() for option in node.css("[selected]") or node.css("option")[:1])
        elif (node.attributes.get("type") or "").lower() in ("checkbox", "radio"):
            value = BOXES["checked" in node.attributes]
        node.replace_with(f" {value} ")


def _write_definitions(glossary: LexborNode) -> None:
    """Writes terms on a line, and ": " before what they mean. Bare paragraphs would not show the pairs."""
    parts = []
    nodes = [
        each for node in glossary.iter(True) for each in (node.iter(True) if node.tag == "div" else [node])
    ]
    for is_term, group in groupby(
        (node for node in nodes if node.tag == "dd" or node.text().strip()), lambda node: node.tag == "dt"
    ):
        inner = [(node.inner_html if node.tag in ("dt", "dd") else node.html) or "" for node in group]
        if is_term:
            parts.append(f"<div>{', '.join(map(str.strip, inner))}</div>")
        else:
            body = "".join(f"<div>{each}</div>" for each in inner)
            parts.append(re.sub(r"^(\s*<(div|p)\b[^<>]*>)+\s*", r"\g<0>: ", body) if parts else body)
    _replace(glossary, "div", "".join(parts))


def _write_numbers(numbered: LexborNode) -> None:
    """Markdown counts only 1, 2, 3. So this list becomes a <ul>, with each item's label in its text."""
    items, attributes = [node for node in numbered.iter() if node.tag == "li"], numbered.attributes
    style = re.search(r"(lower|upper)-(alpha|latin|roman)", attributes.get("style") or "")
    kind = attributes.get("type") or "1"
    if style:
        kind = getattr("i" if style[2] == "roman" else "a", style[1])()
    step = -1 if "reversed" in attributes else 1
    number = _integer(numbered, "start", 1 if step > 0 else len(items)) - step
    for item in items:
        label = _label(number := _integer(item, "value", number + step), kind.lower())
        texts = (node for node in item.traverse(True) if (node.text_content or "").strip())
        if text := next(texts, None):
            # The soft hyphen keeps the library from escaping the label, and `finished` removes it.
            text.insert_before(f"\xad{label.upper() if kind.isupper() else label}. ")
    _replace(numbered, "ul", numbered.inner_html or "")


def _label(number: int, kind: str) -> str:
    if kind == "a" and number > 0:
        return (_label((number - 1) // 26, kind) if number > 26 else "") + chr(ord("a") + (number - 1) % 26)
    if kind == "i" and 0 < number < 400:
        digits = ["", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"]
        tens = digits[number // 10 % 10].translate(str.maketrans("ivx", "xlc"))
        return "c" * (number // 100) + tens + digits[number % 10]
    return str(number)


def _integer(node: LexborNode, attribute: str, default: int) -> int:
    found = re.match(r"\s*-?\d{1,9}", node.attributes.get(attribute) or "")
    return int(found[0]) if found else default


def _open_layout_table(table: LexborNode) -> None:
    """A row of data becomes one line. But some tables only lay out a page, whose paragraphs must stay."""
    rows = [row for group in table.iter() for row in group.iter() if row.tag == "tr"]
    cells = [cell for row in rows for cell in row.iter() if cell.tag in ("td", "th")]
    holds_a_page = any(len(cell.text()) > _MAX_CELL_CHARACTERS or cell.css_first("h1, h2") for cell in cells)
    if len(cells) <= len(rows) or (holds_a_page and all(cell.tag == "td" for cell in cells)):
        parts = [node for node in table.iter() if node.tag == "caption"] + cells
        _replace(table, "div", "".join(f"<div>{part.inner_html or ''}</div>" for part in parts))
    elif "border" in table.attributes:
        del table.attrs["border"]  # The library would make a list of some tables without a border.


def _replace(node: LexborNode, tag: str, html: str) -> None:
    other = node.parser.create_node(tag)
    other.inner_html = html
    node.replace_with(other)


def _repeat_spanning_cells(path: Path, table: LexborNode) -> None:
    """Gives each row a copy of the cells that reach into it, so that a row can be read alone."""
    copied = 0
    for group in table.iter():
        above: dict[int, tuple[LexborNode, int]] = {}  # By column: a cell, and the row before which it ends.
        for number, row in enumerate(node for node in group.iter() if node.tag == "tr"):
            cells, column = [node for node in row.iter() if node.tag in ("td", "th")][::-1], 0
            while True:
                cell, end = above.get(column, (row, 0))
                if end > number:
                    check_size(path, copied := copied + len(cell.html or ""), " of repeated cells")
                    (cells[-1].insert_before if cells else row.insert_child)(cell)
                elif not cells:
                    break
                elif "rowspan" in (cell := cells.pop()).attributes:
                    above[column] = cell, number + (_integer(cell, "rowspan", 1) or 65534)
                    del cell.attrs["rowspan"]
                column += max(1, _integer(cell, "colspan", 1))
