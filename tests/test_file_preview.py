"""Tests of the printout of `preview`."""

import partialout as po


def test_printout_has_each_column_with_its_notes_and_errors(tmp_path):
    path = tmp_path / "pay.csv"
    rows = [f"{index},{'pending' if index == 7 else 100 + index % 9}" for index in range(30)]
    path.write_text("\n".join(["id,pay", *rows]) + "\n")
    text = " ".join(str(po.preview(path)).split())
    assert text.startswith("pay.csv: 30 rows and 2 columns")
    assert "id number 30 0 0" in text
    assert "'pending' in row 9" in text
    assert "pay number 9 1 100" in " ".join(str(po.preview(path, na=["pending"])).split())


def test_printout_of_a_wide_file_is_truncated(tmp_path):
    path = tmp_path / "wide.csv"
    lines = [",".join(f"c{index}" for index in range(120)), ",".join(["long text " * 9] * 120)]
    path.write_text("\n".join(lines) + "\n")
    text = str(po.preview(path))
    assert "Only the first 100 columns are listed." in text
    assert "c99 " in text and "c100" not in text
    assert max(map(len, text.splitlines())) <= 80
