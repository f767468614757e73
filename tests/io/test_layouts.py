"""Tests of delimited text: separators, encodings, headers, footers and malformed rows."""

import gzip
import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from error_assertions import raises_error

from partialout.io.readers import open_table
from partialout.io.table import TableFile
from partialout.notes import Note

COLUMN_USES = {"y": "number", "x": "auto", "région": "label"}
CLEAN_TEXT = "y,x,région\n1.5,2,Île\n-2.25,3,Nord\n4,5,Sud\n"
EXPECTED_ROWS = [(1.5, 2.0, "Île"), (-2.25, 3.0, "Nord"), (4.0, 5.0, "Sud")]
DECIMAL_COMMA_TEXT = CLEAN_TEXT.replace(",", ";").replace(".", ",")
NUMERIC_USES = {"y": "number", "x": "number"}

CONTENT_BY_LAYOUT = {
    "clean": CLEAN_TEXT,
    "semicolons": CLEAN_TEXT.replace(",", ";"),
    "tabs": CLEAN_TEXT.replace(",", "\t"),
    "bars": CLEAN_TEXT.replace(",", "|"),
    "decimal commas": DECIMAL_COMMA_TEXT,
    "sep line": "sep=;\r\n" + DECIMAL_COMMA_TEXT,
    "byte order mark": CLEAN_TEXT.encode("utf-8-sig"),
    "utf-16": CLEAN_TEXT.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN_TEXT).encode("utf-16-be"),
    "windows-1252": CLEAN_TEXT.encode("cp1252"),
    "gzip": gzip.compress(CLEAN_TEXT.encode("cp1252"), mtime=0),
    "windows line ends": CLEAN_TEXT.replace("\n", "\r\n"),
    "old mac line ends": CLEAN_TEXT.replace("\n", "\r"),
    "doubled returns": CLEAN_TEXT.replace("\n", "\r\r\n"),
    "no last line end": CLEAN_TEXT.rstrip(),
    "title rows": 'Survey, wave 2\ny\n"of y; and x\nin full"\n\n' + CLEAN_TEXT,
    "titles over semicolons": "Löhne, 2020;;\n;;\n" + DECIMAL_COMMA_TEXT,
    "blank rows": "\n\n" + CLEAN_TEXT.replace("\n", "\n\n,,\n \n") + '"","",""\n',
    "blank columns": "".join(f",,{line.replace(',', ',,')}\n" for line in CLEAN_TEXT.splitlines()),
    "note": CLEAN_TEXT + "Provisional figures\n",
    "padded notes": CLEAN_TEXT + ",,\nSource: a survey,,\nAll figures are rounded,,\n",
    "note with commas": CLEAN_TEXT + "\nSource: Smith, Jones, and others, 2020",
    "total": CLEAN_TEXT + "Total,10,\n",
    "trailing separators": CLEAN_TEXT.replace("\n", ",\n"),
    "trailing under the header": CLEAN_TEXT.replace("\n", ",\n").replace(",\n", "\n", 1),
    "trailing in one row": CLEAN_TEXT.replace("Nord", "Nord,,"),
    "R": '"","y","x","région"\n"1",1.5,2,"Île"\n"2",-2.25,3,"Nord"\n"3",4,5,"Sud"\n',
    "R table": '"y"\t"x"\t"région"\n"1"\t1.5\t2\t"Île"\n"2"\t-2.25\t3\t"Nord"\n"3"\t4\t5\t"Sud"\n',
    "R, last blank": '"y"\t"x"\t"région"\t"w"\n"3"\t1.5\t2\t"Île"\t\n"7"\t-2.25\t3\t"Nord"\t\n'
    '"8"\t4\t5\t"Sud"\t\n',
    "R, unquoted": "y\tx\trégion\tw\n1\t1.5\t2\tÎle\t\n2\t-2.25\t3\tNord\t9\n3\t4\t5\tSud\t\n",
    "R table, spaces": '"y" "x" "région"\n"a b" 1.5 2 "Île"\n"c" -2.25 3 "Nord"\n"d" 4 5 "Sud"\n',
    "R, spaces, last blank": '"y" "x" "région" "w"\n"1" 1.5 2 "Île" \n"2" -2.25 3 "Nord" \n'
    '"3" 4 5 "Sud" \n',
    "R, spaces, inner blank": '"w" "y" "x" "région"\n"1"  1.5 2 "Île"\n"2"  -2.25 3 "Nord"\n'
    '"3"  4 5 "Sud"\n',
    "a printed frame": "      y  x région\n0  1.50  2    Île\n1 -2.25  3   Nord\n2  4  5 Sud\n",
    "a space after each row": CLEAN_TEXT.replace(",", " ").replace("\n", " \n"),
    "ids, then separators": "id,y,x,région\n1,1.5,2,Île,\n2,-2.25,3,Nord,\n3,4,5,Sud,\n",
    "spaces between": "A title, in words\n" + CLEAN_TEXT.replace(",", " "),
    "space-aligned": "    y  x région \n  1.5  2 Île  \n-2.25  3 Nord\n    4  5 Sud\n",
    "units": CLEAN_TEXT.replace("\n", "\n1000 t,(%),\n", 1),
    "column numbers": CLEAN_TEXT.replace("\n", "\n(1),(2),(3)\n", 1),
    "questions": CLEAN_TEXT.replace(
        "\n", '\nYour pay?,"Age, in years",Where?\nQID1,QID2,QID3\n', 1
    ),
    "utf-16 without a BOM": CLEAN_TEXT.encode("utf-16-le"),
    "pandas": ",y,x,région\n0,1.5,2,Île\n1,-2.25,3,Nord\n2,4,5,Sud\n",
    "spaces": CLEAN_TEXT.replace(",", " , ").replace("\n", "\xa0\n"),
    "spaces before quotes": 'y, x, "région"\n1.5, 2, "Île"\n-2.25, "3", Nord\n4, 5, "Sud"\n',
    "letter case": CLEAN_TEXT.replace("y,x,région", "Y,X,RÉGION"),
    "decomposed accent": CLEAN_TEXT.replace("é", "e\u0301"),
    "quoted": 'y,x,"a,\nb",région\n1.5,2,"c,""d""\n\ne",Île\n-2.25,3,,Nord\n4,5,"\r",Sud\n',
    "inch marks": 'y,x,région,pipe\n1.5,2,Île,5" wide\n-2.25,3,Nord,\n4,5,Sud,7" wide\n',
    "comma in a name": DECIMAL_COMMA_TEXT.replace("\n", ";Preis, netto\n"),
    "semicolon in a name": CLEAN_TEXT.replace("\n", ",Age; years\n", 1).replace("Île", "Île,3"),
    "bar in a name": CLEAN_TEXT.replace("\n", ",a|b\n"),
    "short rows": "y,x,région,remark\n1.5,2,Île\n-2.25,3,Nord,late\n4,5,Sud\n",
    "zlib-like prefix": "f,y,x,région\nx^2,1.5,2,Île\na,-2.25,3,Nord\nb,4,5,Sud\n",
    "repeated unused name": CLEAN_TEXT.replace("\n", ",a,a\n"),
}


@pytest.mark.parametrize("layout", CONTENT_BY_LAYOUT)
def test_each_layout_gives_the_expected_rows(layout, write_file):
    file = open_table(write_file(CONTENT_BY_LAYOUT[layout]), COLUMN_USES)
    frame = file.read_columns(COLUMN_USES).frame
    assert frame.columns == list(COLUMN_USES)
    assert frame.rows() == EXPECTED_ROWS
    assert file.read_original_frame().height == 3


@pytest.mark.parametrize("name", ["d[1].csv", "d*.txt", "données 2.tsv", "really text.xls"])
def test_file_name_does_not_affect_parsing(name, write_file, read_table):
    assert read_table(write_file(CLEAN_TEXT, name), COLUMN_USES).frame.rows() == EXPECTED_ROWS


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(CLEAN_TEXT.encode())))
    file = open_table("-", COLUMN_USES)
    assert file.read_columns(COLUMN_USES).frame.rows() == EXPECTED_ROWS
    assert file.read_columns({"x": "label"}).frame["x"].to_list() == [2, 3, 5]


def test_special_characters_and_case_variants_in_names_are_matched(read_table):
    names = ["net pay ($)", "C", "I", "lambda", "^a.*$", "*", "a;b"]
    column_uses = dict.fromkeys([*names, "LAMBDA"], "number")
    text = ",".join(names) + "\n1,2,3,4,5,6,7\n"
    frame = read_table(text, column_uses).frame
    assert (frame.columns, frame.rows()) == (list(column_uses), [(1, 2, 3, 4, 5, 6, 7, 4)])


def test_name_with_a_line_break_is_matched(read_table):
    assert read_table('"net\r\npay",x\n1,2\n', {"net pay": "number", "x": "auto"}).frame.rows() == [
        (1, 2)
    ]


def test_excluded_total_has_a_note_and_blank_rows_have_none(read_table):
    assert read_table(CONTENT_BY_LAYOUT["total"], COLUMN_USES).notes == (
        Note("summary_rows_excluded", rows=(5,), label="Total"),
    )
    assert read_table(CONTENT_BY_LAYOUT["blank rows"], COLUMN_USES).notes == ()


@pytest.mark.parametrize(
    "text",
    [
        "g,y,x\nmale,1,2\ntotal,3,4\nmale,5,6\ntotal,7,8\n",
        "g,y,x\nChad,1,2\nPeru,3,4\nTogo,5,6\nZimbabwe,,\n",
        "g,y,x\n# 1,1,2\n# 2,3,4\n# 3,5,6\n# 4,7,8\n",
        "g,y,x\nChad,1,2\nPeru,3,4\nTogo,5,6\n\nUnited States of America,7,8\n",
    ],
)
def test_data_rows_resembling_a_footer_are_retained(text, read_table):
    assert read_table(text, NUMERIC_USES).frame.height == 4


@pytest.mark.parametrize(
    ("content", "code", "message_fragments"),
    [
        ("y,x,x\n1,2,3\n", "ambiguous_column", ["'x'"]),
        ("y,xx\n1,2\n", "unknown_column", ["'x'", "'xx'"]),
        ("y,x,z\n1,2,3\n4,5,5,6\n7,8,9\n", "wrong_field_count", ["Row 3 ", "4 fields", "has 3"]),
        ("y,x,z\n1,2,\n4,5,5,\n7,8,9\n", "wrong_field_count", ["Row 3 ", "4 fields"]),
        ("title\ny,x\n1,2\n\n3,4,5\n", "wrong_field_count", ["Row 5 ", "3 fields"]),
        ("y,x\n1,2,5\n3,4,5\n", "wrong_field_count", ["Row 2 ", "3 fields"]),
        ('y,x,z\n1,2,"a\n3,4,b\n', "unclosed_quote", ["Row 2 "]),
        ('y,x,z\n1,2,"a\n3,4,b\n5,6,"c"\n', "unclosed_quote", ["Row 2 "]),
        ("y,x,z\n1,2,3\n4,5,6\n7,8", "truncated_file", ["row 4", "2 of 3"]),
        (gzip.compress(CLEAN_TEXT.encode(), mtime=0)[:-12], "corrupt_file", []),
        ("", "empty_file", []),
        ("\n \n", "empty_file", []),
        ("y,x\n\n", "no_data_rows", []),
        ("y:x\n1:2\n", "single_column_file", ["'y:x'"]),
        ("y x z\n1 2 3\n4  6\n", "wrong_field_count", ["Row 3 ", "2 fields", "NA"]),
        ("y\tx\n1\t2\t\n2\t5\t\n", "ambiguous_row_names", ["'y'"]),
        ("y x z\n1 2 5 \n2 5 7 \n", "ambiguous_row_names", ["'y'"]),
        (b"FEA1\0\0\0\0", "unsupported_file_format", ["Feather"]),
        (b"PK\x03\x04data.csv", "unsupported_file_format", ["zip"]),
        ("y,x\n1," + "2" * 200_000 + "\n", "unreadable_cell", []),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary_file", []),
        ("y,x" + ",c" * 50_000 + "\n1,2\n", "too_many_columns", ["50,000"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_file_raises_a_specific_error(content, code, message_fragments, read_table):
    with raises_error(code, *message_fragments):
        read_table(content, NUMERIC_USES)


def test_invalid_path_or_sheet_raises(tmp_path, read_table):
    with raises_error("file_not_found", "absent.csv"):
        read_table(tmp_path / "absent.csv", NUMERIC_USES)
    with raises_error("path_is_directory"):
        read_table(tmp_path, NUMERIC_USES)
    with raises_error("sheet_not_applicable", "'Data'"):
        read_table(CLEAN_TEXT, NUMERIC_USES, sheet="Data")


def test_modified_or_deleted_file_raises(write_file):
    path = write_file(CLEAN_TEXT)
    file = open_table(path, COLUMN_USES)
    file.read_columns(COLUMN_USES)
    write_file(CLEAN_TEXT + "6,7,Est\n")
    for read_file in (
        lambda: file.read_columns(COLUMN_USES),
        file.read_original_frame,
        lambda: list(file.iter_batches(COLUMN_USES)),
    ):
        with raises_error("file_changed"):
            read_file()
    path.unlink()
    with raises_error("file_changed"):
        file.read_columns(COLUMN_USES)


def test_ascii_csv_imports_no_other_reader_library(write_file):
    script = (
        "import sys; from partialout.io.readers import open_table;"
        "w = {'y': 'number'};"
        f"open_table(sys.argv[1], w).{TableFile.read_columns.__name__}(w);"
        "libraries = {'chardet', 'python_calamine', 'pyreadstat', 'xlsxwriter', 'pyarrow'};"
        "print(libraries & {*sys.modules})"
    )
    command = [sys.executable, "-c", script, write_file("y,x\n1.5,2\n")]
    assert subprocess.check_output(command, text=True).strip() == "set()"


def make_label_table(name_and_labels):
    """Return `(csv_text, name, labels)` for a 40-row table with a column y and a label column.

    `name_and_labels` has the label column's name and its two labels, separated by spaces. The rows
    alternate between the two labels.
    """
    name, *labels = name_and_labels.split()
    return f"y,{name}\n" + "".join(f"{i}.5,{labels[i % 2]}\n" for i in range(40)), name, labels


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "name_and_labels",
    [
        *(f"{name} a b" for name in ("£", "µ", "é", "€", "Größe", "posición", "échec", "staður")),
        *("Größe Köln Tromsø", "price £5 £3"),
    ],
)
def test_unicode_and_cp1252_encodings_are_detected(encoding, name_and_labels, read_table):
    text, name, labels = make_label_table(name_and_labels)
    assert read_table(text.encode(encoding), {name: "label"}).frame[name].to_list() == labels * 20


@pytest.mark.parametrize(
    ("encoding", "name_and_labels"),
    [
        ("cp1250", "województwo Śląskie Świętokrzyskie"),
        ("cp1250", "płeć mężczyzna kobieta"),
        ("cp1251", "город Москва Омск"),
        ("cp1253", "πόλη Αθήνα Πάτρα"),
        ("cp1256", "مدينة القاهرة دبي"),
        ("cp932", "都市 東京 大阪"),
        ("gbk", "城市 北京 上海"),
        ("big5", "城市 臺北 高雄"),
        ("cp949", "도시 서울 부산"),
    ],
)
def test_legacy_code_pages_are_detected(encoding, name_and_labels, read_table):
    text, name, labels = make_label_table(name_and_labels)
    assert read_table(text.encode(encoding), {name: "label"}).frame[name].to_list() == labels * 20


@pytest.mark.parametrize("note", ["a", "Größe", "„groß“", "«\xa0Île\xa0»"])
@pytest.mark.parametrize("amount_template", ["£{},200", "{}\xa0200\xa0€"])
def test_currency_amounts_in_cp1252_are_parsed(amount_template, note, read_table):
    text = "pay\tnote\n" + "".join(f"{amount_template.format(i)}\t{note}\n" for i in range(1, 21))
    frame = read_table(text.encode("cp1252"), {"pay": "number", "note": "label"}).frame
    assert frame.rows() == [(1000 * i + 200, note) for i in range(1, 21)]


@pytest.mark.parametrize("name_and_labels", ["unit µg µm", "unit £m £bn", "José £5 £3"])
def test_ambiguous_bytes_have_a_note_and_are_resolved_by_encoding(name_and_labels, read_table):
    text, name, labels = make_label_table(name_and_labels)
    content = text.encode("cp1252")
    assert [note.code for note in read_table(content, {name: "label"}).notes] == [
        "encoding_detected"
    ]
    table = read_table(content, {name: "label"}, encoding="cp1252")
    assert (table.frame[name].to_list(), table.notes) == (labels * 20, ())


def test_name_outside_the_encoding_raises(read_table):
    text, name, labels = make_label_table("şehir İzmir Muğla")
    with raises_error("invalid_encoding", name, "UTF-8"):
        read_table(text.encode("cp1254"), {name: "label"}, encoding="cp1252")
    assert (
        read_table(text.encode("utf-8-sig"), {name: "label"}).frame[name].to_list() == labels * 20
    )


def test_invalid_bytes_raise_only_in_requested_columns(read_table):
    text = "y,région,remark\n" + "".join(f"1,Île {i},\n" for i in range(9000))
    content = text.encode() + b"2,Nord,caf\xe9\n"
    assert read_table(content, {"région": "label"}).frame.row(0) == ("Île 0",)
    with raises_error("invalid_encoding", "row 9,002"):
        read_table(content, {"remark": "label"})


def test_utf8_is_detected_after_a_long_ascii_prefix(read_table):
    text = "y,g\n" + "1.5,Nord\n" * 60_000 + "2,Île\n"
    assert read_table(text, {"g": "label"}).frame["g"][-1] == "Île"


@pytest.mark.parametrize("column_numbers", ["1,2,3,4", "А,1,2,3"])
def test_column_number_row_is_excluded(column_numbers, read_table):
    body = "".join(f"Firm {i},{20 + i * i}.5,{i % 4},{300 + 7 * i}\n" for i in range(8))
    assert read_table(f"g,y,x,z\n{column_numbers}\n{body}", NUMERIC_USES).frame.height == 8
    consecutive_rows = "".join(f"{i},{i + 1},{i + 2}\n" for i in range(1, 40, 3))
    assert read_table(f"y,x,z\n{consecutive_rows}", NUMERIC_USES).frame.height == 13


def test_first_data_row_is_not_classified_as_units(read_table):
    with raises_error("text_in_numeric_column", "'oops'", "row 2"):
        read_table("y,x\noops,1\n2,3\n4,5\n5,9\n", NUMERIC_USES)
    with raises_error("text_in_numeric_column", "'oops'", "row 2"):
        read_table("g,y\na,oops\nb,3\na,5\nb,9\na,1\n", {"y": "number"})
    assert read_table("y,x\nNA,NA\n2,3\n4,5\n", NUMERIC_USES).frame.height == 3


def test_rows_are_numbered_as_a_spreadsheet_shows_them(write_file):
    text = 'Title\n\ng,y,x\n,kg,cm\nTotal,70.75,9.5\n"a\nb",10.5,2\n\nc,20.25,3.5\nd,40,4\n'
    assert open_table(write_file(text), NUMERIC_USES).get_row_numbers(
        np.array([2, 0, 1])
    ).tolist() == [9, 6, 8]


@pytest.mark.parametrize(
    ("labels", "encoding", "trailing_bytes"),
    [(("Łódź", "Kraków"), "cp1250", b""), (("Île", "Genève"), "utf-8", b"9,9,,caf\xe9\n")],
)
def test_misdetected_encoding_preserves_numbers_and_groups(
    labels, encoding, trailing_bytes, read_table
):
    text = "y,x,g,remark\n" + "".join(f"{i}.5,{i % 7},{labels[i % 2]},\n" for i in range(40))
    frame = read_table(
        text.encode(encoding) + trailing_bytes, {**NUMERIC_USES, "g": "label"}
    ).frame.head(40)
    assert frame["y"].to_list() == [i + 0.5 for i in range(40)]
    assert frame["g"].to_list() == frame["g"][:2].to_list() * 20 and frame["g"].n_unique() == 2


@pytest.mark.parametrize("row_count", [40, 20_000])
@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("gbk", "男女"), ("cp932", ("男性", "女性")), ("cp949", "남여"), ("big5", ("台北", "高雄"))],
)
def test_short_cjk_labels_are_detected(encoding, labels, row_count, read_table):
    text = "y,g\n" + "".join(f"{i}.5,{labels[i % 2]}\n" for i in range(row_count))
    assert read_table(text.encode(encoding), {"g": "label"}).frame["g"][:2].to_list() == [*labels]


@pytest.mark.parametrize("row_count", [20, 20_000])
def test_one_nul_in_an_unused_cell_is_ignored(row_count, read_table):
    text = "y,g,remark\n" + "".join(f"{i * i}.5,Köln,\n" for i in range(row_count))
    frame = read_table(text + "3,Ulm,a\0b\n7,Ulm,\n", {"y": "number", "g": "label"}).frame
    assert (frame.height, frame["g"][0]) == (row_count + 2, "Köln")


def test_first_row_of_numbers_is_not_a_header(write_file):
    with raises_error("missing_header", "row 1"):
        open_table(write_file("1.5,2,30\n2.5,4,10\n7,1,20\n"), {})
    assert open_table(write_file("2010,2020\n1,2\n5,3\n"), {}).column_names == ("2010", "2020")
    assert open_table(write_file("5,10\n1,2\n5,3\n"), {"5": "number"}).column_names == ("5", "10")
