import base64
import io
import random
import re
import zipfile
from collections import Counter
from xml.etree import ElementTree

import pytest

from seq2onnx.documents import docx
from seq2onnx.errors import InputError
from tests.support.document_files import (
    backwards,
    hostile,
    run_program,
    sentences_of,
    translated,
    unzipped,
    word_file,
    words,
)

BOLD, ITALIC = "<w:b/>", "<w:i/>"
NOTE = '<w:r><w:rPr><w:rStyle w:val="Note"/></w:rPr><w:footnoteReference w:id="2"/></w:r>'
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
# A flat OpenDocument text, for LibreOffice to save as .docx.
WRITER = f"""<?xml version="1.0" encoding="UTF-8"?>
<office:document xmlns:office="urn:oasis:names:tc:opendocument:xmlns:office:1.0"
 xmlns:text="urn:oasis:names:tc:opendocument:xmlns:text:1.0" xmlns:xlink="http://www.w3.org/1999/xlink"
 xmlns:style="urn:oasis:names:tc:opendocument:xmlns:style:1.0"
 xmlns:table="urn:oasis:names:tc:opendocument:xmlns:table:1.0"
 xmlns:draw="urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"
 xmlns:svg="urn:oasis:names:tc:opendocument:xmlns:svg-compatible:1.0"
 xmlns:fo="urn:oasis:names:tc:opendocument:xmlns:xsl-fo-compatible:1.0"
 office:version="1.2" office:mimetype="application/vnd.oasis.opendocument.text">
<office:automatic-styles><style:page-layout style:name="L"/>
<style:style style:name="B" style:family="text"><style:text-properties fo:font-weight="bold"/></style:style>
</office:automatic-styles>
<office:master-styles><style:master-page style:name="Standard" style:page-layout-name="L">
<style:header><text:p>the head</text:p></style:header>
<style:footer><text:p>the page <text:page-number>1</text:page-number></text:p></style:footer>
</style:master-page></office:master-styles>
<office:body><office:text>
<text:p>we see a <text:span text:style-name="B">red house</text:span> near <text:a
 xlink:href="https://example.org/a">this link</text:a> today.<text:note text:note-class="footnote">
<text:note-citation>1</text:note-citation><text:note-body><text:p>a note</text:p></text:note-body></text:note>
</text:p><text:p>an image<draw:frame text:anchor-type="as-char" svg:width="1cm" svg:height="1cm"><draw:image>
<office:binary-data>{PIXEL}</office:binary-data></draw:image></draw:frame></text:p>
<table:table><table:table-column/><table:table-row>
<table:table-cell><text:p>a cell</text:p></table:table-cell></table:table-row></table:table>
</office:text></office:body></office:document>"""


def run(text, properties=""):
    properties = properties and f"<w:rPr>{properties}</w:rPr>"
    return f'<w:r>{properties}<w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*content):
    return f'<w:p w:rsidR="1"><w:pPr><w:jc w:val="center"/></w:pPr>{"".join(content)}</w:p>'


def link(*content):
    return f'<w:hyperlink r:id="rId1">{"".join(content)}</w:hyperlink>'


def field(code, *content):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{each}"/></w:r>' for each in ("begin", "separate", "end")
    )
    return f"{begin}<w:r><w:instrText>{code}</w:instrText></w:r>{separate}{''.join(content)}{end}"


def text_box(*content):
    return f"<w:r><w:pict><w:txbxContent>{''.join(content)}</w:txbxContent></w:pict></w:r>"


def assert_becomes(source, expected, function=backwards):
    assert unzipped(translated("a.docx", word_file(source), function)) == unzipped(word_file(expected))


def test_formats_follow_their_words_however_the_runs_were_cut():
    source = paragraph(
        run("we s"),
        '<w:proofErr w:type="spellStart"/>',
        run("ee a ", '<w:lang w:val="en-GB"/>'),
        run("re", BOLD),
        run("d", BOLD + "<w:noProof/>"),
        run(" "),
        run("house", BOLD),
        run(" there "),
        run("now", ITALIC),
    )
    assert sentences_of("a.docx", word_file(source)) == ["we see a red house there now"]
    assert_becomes(
        source, paragraph(run("NOW", ITALIC), run(" THERE "), run("HOUSE RED", BOLD), run(" A SEE WE"))
    )


@pytest.mark.parametrize(
    "wrap",
    [
        link,
        lambda content: field('HYPERLINK "a"', content),
        '<w:sdt><w:sdtPr><w:id w:val="1"/></w:sdtPr><w:sdtContent>{}</w:sdtContent></w:sdt>'.format,
    ],
    ids=["link", "field", "control"],
)
def test_a_link_follows_its_words(wrap):
    source = paragraph(run("go to "), wrap(run("our ", ITALIC) + run("site", ITALIC)), run(" now"))
    assert_becomes(source, paragraph(run("NOW "), wrap(run("SITE OUR", ITALIC)), run(" TO GO")))


def test_fields_notes_tabs_deletions_and_text_boxes_keep_their_places():
    def body(case):
        deleted = "<w:del><w:r><w:delText>gone</w:delText></w:r></w:del>"
        box, page = text_box(paragraph(run(case("boxed")))), field("REF a", run("Table 1"))
        return paragraph(
            run(case("see ")), page, run(case(" here")), NOTE, run("."), "<w:r><w:tab/></w:r>", deleted,
            run(case("Next")), box,
        )  # fmt: skip

    assert sentences_of("a.docx", word_file(body(str))) == ["see X1 here.", "Next", "boxed"]
    assert_becomes(body(str), body(str.upper), str.upper)


def test_tables_headers_footers_and_notes_are_translated_and_nothing_else():
    def file(text):
        parts = dict.fromkeys(("header1", "footer2", "footnotes", "endnotes"), paragraph(run(text)))
        table = f"<w:tbl><w:tr><w:tc>{paragraph(run(text))}</w:tc></w:tr></w:tbl>"
        return word_file(table, styles=paragraph(run("style")), **parts)

    assert unzipped(translated("a.docx", file("a &amp; b"))) == unzipped(file("A &amp; B"))


def test_any_output_leaves_the_structure_intact():
    def content(rng, depth):
        for index in range(rng.randint(1, 6)):
            text = run(words(rng) + rng.choice(["", " ", ". "]), rng.choice(["", "", BOLD, ITALIC]))
            others = [
                NOTE,
                "<w:r><w:br/></w:r>",
                f'<w:bookmarkStart w:id="{index}"/>',
                field("PAGE", run("1")),
            ]
            if depth:
                inner = "".join(content(rng, depth - 1))
                others += [link(inner), text_box(paragraph(inner)), field("HYPERLINK", text)]
            yield text if rng.random() < 0.6 else rng.choice(others)

    def structure(data):
        elements = list(ElementTree.fromstring(unzipped(data)["word/document.xml"]).iter())
        depth = 0
        for part in (each.attrib.popitem()[1] for each in elements if each.tag.endswith("}fldChar")):
            depth += (part == "begin") - (part == "end")
            assert depth >= (part != "end")
        return Counter(each.tag for each in elements if not re.search(r"\}(r|t|rPr|b|i)$", each.tag))

    for seed in range(60):
        source = word_file(paragraph(*content(random.Random(seed), 1)))
        assert unzipped(translated("a.docx", source, str)) == unzipped(source)
        assert structure(translated("a.docx", source, hostile(seed))) == structure(source), seed


def archive(content, method=zipfile.ZIP_DEFLATED, name="word/document.xml"):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as written:
        written.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\xd0\xcf\x11\xe0" + bytes(600), "damaged, encrypted or an old .doc"),
        (word_file("")[:-30], "damaged"),
        (archive("<a/>", zipfile.ZIP_STORED).replace(b"<a/>", b"<b/>"), "damaged.*CRC"),
        (archive("<a/>", zipfile.ZIP_BZIP2), "another method than deflate"),
        (archive("", name="xl/workbook.xml"), "no Word document inside"),
        (archive("<document/>"), "not XML as Word writes it"),
        (word_file("\n<w:p>"), "word/document.xml cannot be read. Line 2: the XML is not well formed"),
        (word_file("<w:sdt>" * 200 + "</w:sdt>" * 200), "nested over 100 levels"),
        (word_file(" " * 20_000_000), "text unpacks to over 20 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(data, message):
    with pytest.raises(InputError, match=f"a.docx: .*{message}"):
        translated("a.docx", data)


def test_the_unpacked_size_is_limited(monkeypatch):
    monkeypatch.setattr(docx, "MAX_UNPACKED_BYTES", 1_000_000)
    with pytest.raises(InputError, match="unpacks to over 1 MB"):
        translated("a.docx", word_file("", styles=" " * 1_000_000))


@pytest.mark.external
def test_a_file_that_libreoffice_saved_opens_in_it_again(tmp_path):
    def convert(path, extension):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        run_program("soffice", profile, "--headless", "--convert-to", extension, "--outdir", tmp_path, path)
        return path.with_suffix(f".{extension}").read_bytes()

    (tmp_path / "in.fodt").write_text(WRITER, encoding="utf-8")
    source = convert(tmp_path / "in.fodt", "docx")
    (tmp_path / "out.docx").write_bytes(output := translated("in.docx", source, backwards))
    before, after = unzipped(source), unzipped(output)
    assert list(before) == list(after) and base64.b64decode(PIXEL) in after.values()
    assert all(re.search("document|header|foot", name) for name in before if before[name] != after[name])

    tree = ElementTree.fromstring(convert(tmp_path / "out.docx", "fodt"))
    for space in tree.iterfind(".//{*}s"):
        space.text = " "
    text = {each.tag.split("}")[1]: " ".join("".join(each.itertext()).split()) for each in tree.iter()}
    assert (text["header"], text["note-body"], text["table-cell"]) == ("HEAD THE", "NOTE A", "CELL A")
    assert (text["footer"], text["a"]) == ("1 PAGE THE", "LINK THIS")
    assert "https://example.org/a" in tree.find(".//{*}a").attrib.values()
    assert "HOUSE RED" in [span.text for span in tree.iterfind(".//{*}span")]
    assert text["body"].startswith("TODAY LINK THIS NEAR HOUSE RED A SEE WE.") and "image" in text
