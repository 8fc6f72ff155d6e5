import csv
import os

import pytest
import torch
from markdown_it import MarkdownIt

from gemmery.bench.display import Table
from gemmery.bench.provenance import provenance
from gemmery.command.output import show
from gemmery.runtime import files

NAMES = ["a|b", "**x** _y_ `z`", "<b>&amp;</b>", "[red](x)", "back\\|slash", "q_proj", "~~no~~ :smile:"]


def test_markdown_shows_names_as_they_are(capsys):
    show(Table("# title", ("Name", "Count"), [[(name, "1") for name in NAMES]], ["*end*"], 1), markdown=True)
    out = capsys.readouterr().out
    spans = [token.children for token in MarkdownIt("js-default").parse(out) if token.type == "inline"]
    assert all(len(span) == 1 and span[0].type == "text" for span in spans)
    assert [span[0].content for span in spans][3:-1:2] == NAMES and spans[0][0].content == "# title"
    assert "| --- | ---: |" in out and "q_proj" in out


@pytest.mark.parametrize("markdown", [False, True])
def test_control_characters_are_spelled_out(markdown, capsys):
    text = "a\x1b[2J\n\u202e\udcffb"
    show(Table(text, (text,), [[(text,)]], [text]), markdown)
    out = capsys.readouterr().out
    assert out.count("x1b") == 4 and not set(out) & set("\x1b\u202e\udcff")


def test_a_table_takes_no_markup(capsys):
    show(Table("", ("Name",), [[(name,) for name in NAMES]]))
    out = capsys.readouterr().out
    assert all(name in out for name in NAMES)


def test_writing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    files.write(link, "µs\r\n")
    assert link.is_symlink() and real.read_bytes() == "µs\r\n".encode()
    assert real.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(path, content):
        path.write_text("half")
        raise OSError(28, os.strerror(28))

    (tmp_path / "a").write_text("old")
    monkeypatch.setattr(files.Path, "write_bytes", full_disk)
    with pytest.raises(ValueError, match="No space"):
        files.write(tmp_path / "a", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "cause"), [(".", "a folder"), ("no/a", "no folder"), ("a" * 300, "too long")]
)
def test_a_bad_name_is_explained(name, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        files.write(tmp_path / name, "")


def test_an_abandoned_draft_goes_with_a_later_write(tmp_path):
    old, fresh, mine = (tmp_path / f".gemmery-{name}" for name in ("0" * 16, "1" * 16, "notes"))
    for path in old, fresh, mine:
        path.touch()
    for path in old, mine:
        os.utime(path, (1, 1))
    files.write(tmp_path / "a", "")
    assert {*tmp_path.iterdir()} == {fresh, mine, tmp_path / "a"}


def test_csv_holds_no_formula():
    (row,) = csv.reader(files.as_csv([("=1+1", " @a", "a,b", -1.5, None)]).splitlines())
    assert row == ["'=1+1", "' @a", "a,b", "-1.5", ""]


def test_provenance_names_the_software():
    found = provenance(torch.device("cpu"))
    assert found["device"].startswith("CPU") and found["versions"]["torch"] == torch.__version__
