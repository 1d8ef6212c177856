import openpyxl
import pytest

from seq2onnx.errors import InputError, OptionError, Seq2OnnxWarning
from seq2onnx.jobs.glossary import read_glossary

pytestmark = pytest.mark.filterwarnings("ignore::seq2onnx.Seq2OnnxWarning")

FERRY = [("ferry", "Fähre")]


@pytest.fixture(params=["csv", "xlsx"])
def read(tmp_path, request):
    """Reads these lines as a CSV file and as a workbook."""

    def call(text, *languages):
        path = tmp_path / f"terms.{request.param}"
        if request.param == "csv":
            path.write_text(text, "utf-8")
        else:
            book = openpyxl.Workbook()
            for line in text.splitlines():
                book.active.append([cell or None for cell in line.split(",")])
            book.save(path)
        return read_glossary(path, *languages)

    return call


@pytest.mark.parametrize(
    "first",
    [
        *("to,zu", "zu,to", "it,es", "we,ab", "in,en", "from,de", "no,no", "spa,spa"),
        *("source,source", "target,Ziel", "original,original", "German,Deutsch", "French,français"),
    ],
)
def test_a_first_row_of_ordinary_words_is_a_term(read, first):
    assert read(f"{first}\nferry,Fähre") == [tuple(first.split(",")), *FERRY]


def test_a_doubtful_first_row_is_told_and_the_languages_decide_it(read):
    with pytest.warns(Seq2OnnxWarning, match="taken for a term, though it could be a header"):
        read("it,es\ntraghetto,ferri")
    assert read("it,es\ntraghetto,ferri", "es", "it") == [("ferri", "traghetto")]


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{header}\nferry,Fähre"
            for header in ("en,de", "en,it", "eng,deu", "Englisch,Deutsch", "From,To")
        ),
        "To,From\nFähre,ferry",
        "Translation,English\nFähre,ferry",
        "Notes,Target term,Source term\na boat,Fähre,ferry",
        "Term,Translation,Source\nferry,Fähre,a dictionary",
        "Source language,Target language,Source text,Target text\nen,de,ferry,Fähre",
        "ID,English,Comment,German\n1,ferry,,Fähre",
        "Our terms,May\n\n,Target,Source\n,Fähre,ferry",
    ],
)
def test_a_header_says_where_the_terms_are(read, text):
    assert read(text) == FERRY


@pytest.mark.parametrize(
    "header",
    ["fr,de,en", "French,German,English", "Français,Deutsch,English", "fr-FR,de-DE,en-US", "fra,ger,eng"],
)
@pytest.mark.parametrize("languages", [("en", "de"), ("eng_Latn", "deu_Latn"), ("en_XX", ">>deu<<")])
def test_the_languages_choose_among_columns(read, header, languages):
    with pytest.warns(Seq2OnnxWarning) as told:
        assert read(f"{header}\nbac,Fähre,ferry", *languages) == FERRY
    assert not any("--src-lang" in str(each.message) for each in told)


@pytest.mark.parametrize(
    "header, code",
    [
        ("en,pt-BR,pt-PT", "pt_PT"),
        ("en,zh-CN,zh-TW", "zho_Hant"),
        ("English,Chinese (Simplified),Chinese (Traditional)", "zh_TW"),
        ("English,German,Swahili", "swh_Latn"),
        ("eng_Latn,deu_Latn,fuv_Latn", "fuv_Latn"),
    ],
)
def test_the_target_alone_chooses_a_language_or_its_variety(read, header, code):
    assert read(f"{header}\nferry,wrong,right", None, code) == [("ferry", "right")]


@pytest.mark.parametrize(
    "text, notice",
    [
        ("en,de,fr\nferry,Fähre,bac", "from 'en' to 'de'.*--src-lang"),
        ("ferry,Fähre,a boat", "more than two columns.*from column 1 .* column 2"),
        ("source,target\nferry,Fähre,a boat", "more than two columns, as on line 2"),
        ("en,de,notes\nferry,Fähre\nbridge,,to do", r"lack a term or its target \(1, from line 3\)"),
    ],
)
def test_what_is_left_out_is_told(read, text, notice):
    with pytest.warns(Seq2OnnxWarning, match=notice):
        assert read(text) == FERRY


def test_a_language_that_the_header_lacks_is_named(read):
    with pytest.raises(InputError, match="no column for 'es': it has 'en', 'de', 'fr'"):
        read("en,de,fr\nferry,Fähre,bac", "en", "es")
    with pytest.warns(Seq2OnnxWarning, match="no column for 'es'"):
        assert read("en,de\nferry,Fähre", "en", "es") == FERRY


def test_a_term_split_at_its_comma_is_not_taken_for_a_note(tmp_path):
    (path := tmp_path / "terms.csv").write_text("ferry,Fähre\nbridge,Brücke, steinern", "utf-8")
    with pytest.raises(InputError, match=r"Line 2 .* put that term in quotes"):
        read_glossary(path)


def test_a_workbooks_cover_is_passed_over_and_a_bad_term_is_named(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "terms.xlsx"
    book.active.append(["Read me"])
    (sheet := book.create_sheet()).append(["ferry", "Fähre", "#N/A"])
    book.save(path)
    assert read_glossary(path) == FERRY
    sheet.append(["bridge", "=B1"])
    book.save(path)
    with pytest.raises(InputError, match=r"Line 2 .* no stored value"):
        read_glossary(path)


@pytest.mark.parametrize("name", ["terms.ods", "terms.parquet"])
def test_other_formats_are_refused_by_name(tmp_path, name):
    with pytest.raises(OptionError, match=r"Save the glossary as \.csv, \.tsv or \.xlsx"):
        read_glossary(tmp_path / name)
