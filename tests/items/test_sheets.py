"""Files of items as people save them. None may be silently misread."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_jobgrid import InvalidJobError, ItemsFile
from airflow_jobgrid.core.sheets.reading import MAX_FILE_BYTES, read_items

TABLE = "sample,site,dose\n007,Zürich,1.50\nNA,São Paulo,\n"
ROWS = [
    {"sample": "007", "site": "Zürich", "dose": "1.50"},
    {"sample": "NA", "site": "São Paulo", "dose": ""},
]
CLEAN = {
    "a.csv": (TABLE, ROWS),
    "a.tsv": (TABLE.replace(",", "\t"), ROWS),
    "a.json": (json.dumps(ROWS, indent=2, ensure_ascii=False), ROWS),
    "a.jsonl": ("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS), ROWS),
    "a.txt": ("007\nNA\nZürich, São Paulo\n", ["007", "NA", "Zürich, São Paulo"]),
}


def read(content, name="a.csv", **options):
    return read_items(
        content.encode() if isinstance(content, str) else content, ItemsFile(name, **options)
    ).items


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n", "\n\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_format_reads_the_same_in_every_encoding_and_with_every_line_end(name, line_end, encoding):
    text, items = CLEAN[name]
    assert read(text.replace("\n", line_end).encode(encoding), name.upper()) == items


SAME_TABLE = {
    "semicolons": TABLE.replace(",", ";"),
    "tabs": TABLE.replace(",", "\t"),
    "bars": TABLE.replace(",", "|"),
    "a declared delimiter": "sep=;\n" + TABLE.replace(",", ";"),
    "no last line end": TABLE.rstrip(),
    "an end-of-file mark": TABLE + "\x1a",
    "blank rows": "\n,,\n" + TABLE.replace("\nNA", "\n , ,\n\nNA") + ",,\n\n",
    "a blank row under the header": TABLE.replace("\n007", "\n\n007"),
    "a title": "Samples\n" + TABLE,
    "a padded title and a blank row": "Samples of May,,\n,,\n" + TABLE,
    "a title with a comma over semicolons": "Samples, May\n" + TABLE.replace(",", ";"),
    "notes": "Run 5\nOperator,Ann\n\n" + TABLE,
    "labelled notes": "Exported:,2030-01-02,\n" + TABLE,
    "comments": "# made by a tool, v2\n" + TABLE,
    "sections": "[Header]\nDate,2030-01-02\n[Data]\n" + TABLE,
    "spaces around names": TABLE.replace("sample,site,dose", ' sample ,\xa0site," dose "'),
    "spaces around cells": TABLE.replace(",", " , "),
    "quotes": '"sample", "site","dose"\n"007", "Zürich","1.50"\n"NA","São Paulo",""\n',
    "spaces after quotes": '"sample" ,site,"dose" \n"007"  , "Zürich" ,1.50\nNA,São Paulo,"" \n',
    "empty columns": "".join(f",{line},,\n" for line in TABLE.splitlines()),
}


@pytest.mark.parametrize("form", SAME_TABLE)
def test_a_table_reads_like_a_clean_one(form):
    assert read(SAME_TABLE[form]) == ROWS


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("name;dose\na;1,5\nb;2,5\n", [{"name": "a", "dose": "1,5"}, {"name": "b", "dose": "2,5"}]),
        ("name,tags\na,x;y\nb,z;w\n", [{"name": "a", "tags": "x;y"}, {"name": "b", "tags": "z;w"}]),
        ('a,b\n" x ","two\r\nlines, ""quoted"""\n', [{"a": " x ", "b": 'two\nlines, "quoted"'}]),
        ('name\n"Doe, J"\nNA\n', [{"name": "Doe, J"}, {"name": "NA"}]),
        ("name\na;b\nc\nd\n", [{"name": "a;b"}, {"name": "c"}, {"name": "d"}]),
        ("Samples\nname,size\na,1\n", [{"name": "a", "size": "1"}]),
        ("#id,size\n#1,=1+1\n", [{"#id": "#1", "size": "=1+1"}]),
        ("a,b\n", []),
        ("# made by a tool, v2\n# May, 2030\nid,n\na,1\n", [{"id": "a", "n": "1"}]),
        ("# samples\nid\n1\n", [{"id": "1"}]),
        ("Samples\nid,path\ns1,a.fq\n", [{"id": "s1", "path": "a.fq"}]),
        ('a,b\n"x,"" ,\n,""y"" ,",z\n', [{"a": 'x," ,\n,"y" ,', "b": "z"}]),
    ],
)
def test_cells_stay_as_they_were_written(text, items):
    assert read(text) == items


@pytest.mark.parametrize(
    ("name", "content", "line", "words"),
    [
        ("a.csv", "a,b\n1,2\n3\n", 3, "1 of 2 cells"),
        ("a.csv", "a;b\n1;2\n3;4\nTotal: 2\n", 4, "1 of 2 cells"),
        ("a.csv", "a,b\nx,y\nDoe, J,z\nv,w\n", 3, "no name"),
        ("a.csv", "a,b\n" + "x,y\n" * 300 + "Doe, J,z\n", 302, "no name"),
        ("a.csv", "a,b\n\nx,y,z\nu,v,w\n", 3, "no name"),
        ("a.csv", ",a,b\nx,y,z\n", 2, "no name"),
        ("a.csv", 'a,b\n1,2\n"3,4\n5,6\n', 3, "quotes do not match"),
        ("a.csv", "a,b,a\n1,2,3\n", 1, "named 'a'"),
        ("a.csv", "a,b\n1,2\na,b\n", 3, "the header again"),
        ("a.csv", "a,b,c\nx,y,1\nTotal,,1\n", 3, "totals"),
        ("a.csv", "a,b\n-,(mg)\nx,1\n", 2, "units"),
        ("a.csv", "a,b\n1,2\n# 3,4\n", 3, "comment"),
        ("a.csv", "s1,5\ns2,6\n", 1, "columns=[...]"),
        ("a.csv", "name\nDoe, J\nRoe, R\n", 1, "title or the name"),
        ("a.csv", "All samples\n\nname\na\n", 1, "title or the header"),
        ("a.csv", "Project,Alpha\n\nname,size\na,1\n", 1, "title or the header"),
        ("a.csv", "name;dose, mg\na;1,5\n", 1, "delimiter="),
        ("a.csv", 'a b,"a\nb"\n1,2\n', 1, "named 'a b'"),
        ("a.csv", "Run 5, plate 2\n\nid,path\nx,/a\ny,/b\n", 1, "title or the header"),
        ("a.csv", "# id,n\na,1\nb,2\n", 1, "name of a column"),
        ("a.tsv", "full name\nDoe, J\nRoe, R\n", 1, "title or the name"),
        ("a.csv", "place\nSoho, London, UK\nMitte, Berlin, DE\n", 1, "title or the name"),
        ("a.csv", "", 1, "no header"),
        ("a.csv", "name\nx\nЮлия\n".encode("cp1251"), 3, "encoding="),
        ("a.csv", "name\nBiałystok\n".encode("cp1250"), 2, "encoding="),
        ("a.csv", "name\nZürich\n".encode("mac-roman"), 2, "encoding="),
        ("a.csv", "name\n東京\n".encode("shift-jis"), 2, "encoding="),
        ("a.csv", "name\nZoë\n".encode() + "Zoë\n".encode("cp1252"), 2, "neither all UTF-8"),
        ("a.csv", "name\nabc\n".encode("utf-16")[:-1], 2, "not utf-16"),
        ("a.txt", "a\nb\0c" + "\nlong enough" * 9, 2, "control character"),
        ("a.txt", "sample\tsite\n".encode("utf-16"), 1, 'format="tsv"'),
        ("a.txt", "a\n# b\n", 2, "comment"),
        ("a.json", "[\n1,\n]", 3, "not JSON"),
        ("a.json", '\n{"items": [1]}', 2, "not a list"),
        ("a.json", '[\n{"a": 1},\n{"a": 1, "a": 2}]', 3, "twice"),
        ("a.json", '["NaN",\nNaN]', 2, "NaN is not JSON"),
        ("a.json", "[" * 100_000, 1, "too deep"),
        ("a.json", " \n", 1, "empty"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', 3, "not JSON"),
        ("a.jsonl", "1\n007\n", 2, "more follows"),
        ("a.jsonl", "[1, 2]\n", 1, 'format="json"'),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_ambiguous_gets_a_message_with_its_line(name, content, line, words):
    with pytest.raises(InvalidJobError, match=f"^line {line}: ") as raised:
        read(content, name)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("content", "options", "items"),
    [
        ("name\nЮлия\n".encode("cp1251"), {"encoding": "cp1251"}, [{"name": "Юлия"}]),
        ("name;dose, mg\na;1,5\n", {"delimiter": ";"}, [{"name": "a", "dose, mg": "1,5"}]),
        ("Title\nid,2030\na,b\n", {"header_line": 2}, [{"id": "a", "2030": "b"}]),
        ("s1;5\n", {"columns": ["a", "b"]}, [{"a": "s1", "b": "5"}]),
        (",x\ns1,5\n", {"columns": ["a", "b"], "header_line": 1}, [{"a": "s1", "b": "5"}]),
        ("# a\tb\n", {"format": "lines"}, ["# a\tb"]),
    ],
)
def test_an_option_settles_it(content, options, items):
    assert read(content, **options) == items


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", b"PK\x03\x04...", "workbook"),
        ("a.csv.gz", gzip.compress(b"a"), "compressed"),
        ("a.dat", b"a", "format="),
        ("a.txt", lambda: b"a" * (MAX_FILE_BYTES + 1), "larger than 64Mi"),
        ("a.txt", lambda: b"a\n" * 1_000_001, "more than 1,000,000 items"),
    ],
    ids=["workbook", "compressed", "unknown", "large", "long"],
)
def test_what_it_cannot_take_is_refused(name, content, words):
    with pytest.raises(InvalidJobError, match=words):
        read(content() if callable(content) else content, name)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.lists(st.text('ab1 ,;\t|"\n#é', max_size=4), min_size=3, max_size=3), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "A title\n", "Title\n\n"]),
)
def test_a_written_table_comes_back_or_is_refused(rows, delimiter, title):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["x", "y", "z"], *rows])
    try:
        found = read(title + text.getvalue())
    except InvalidJobError:
        return
    expected = [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    assert [[item[name].strip() for name in "xyz"] for item in found] == expected
