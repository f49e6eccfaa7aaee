import os
import subprocess
import sys
import time

import pytest

from jaxlayout import data
from jaxlayout.data import cache as caching
from jaxlayout.errors import UserError

pytestmark = pytest.mark.core


def first_row(file):
    return bytes(data.text(file, split="train", length=4, eval_fraction=0)[0]["inputs"].tolist())


def entries(cache):
    return [path for path in cache.glob("tokens/*") if path.is_dir()]


def test_the_key_is_the_content_not_the_name_or_the_date(write, cache, monkeypatch):
    file = write("a.txt", "first text")
    assert first_row(file) == b"firs"
    saved = file.stat()
    write("a.txt", "other text")
    os.utime(file, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    assert first_row(file) == b"othe"
    monkeypatch.delattr("jaxlayout.data.corpus._write")
    assert first_row(write("moved.txt", "first text")) == b"firs"
    assert len(entries(cache)) == 2


def test_a_large_file_is_hashed_again_only_once_touched(write, monkeypatch):
    monkeypatch.setattr(caching, "_LARGE_BYTES", 0)
    monkeypatch.setattr(time, "time_ns", lambda: 2**62)
    file = write("a.txt", "first text")
    assert first_row(file) == b"firs"
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert first_row(file) == b"firs"
    os.replace(write("b.txt", "other text"), file)
    assert first_row(file) == b"othe"


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 3)])
def test_a_damaged_entry_is_built_again(write, cache, damage):
    file = write("a.txt", "first text")
    first_row(file)
    damage(entries(cache)[0] / "tokens.bin")
    assert first_row(file) == b"firs"


BUILD = """
import os, sys, time
from jaxlayout.data.cache import cached

def build(folder):
    (folder / "out").write_text("half")
    print("built", flush=True)
    if sys.argv[1] == "die":
        os._exit(1)
    time.sleep(0.5)
    (folder / "out").write_text("whole")

print((cached("test", [], None, build) / "out").read_text())
"""


def test_after_a_killed_build_one_of_several_processes_builds_and_all_see_it_whole(cache):
    def start(mode):
        return subprocess.Popen([sys.executable, "-c", BUILD, mode], stdout=subprocess.PIPE, text=True)

    assert start("die").communicate()[0] == "built\n"
    outputs = [process.communicate()[0] for process in [start("live") for _ in range(3)]]
    assert sorted(outputs) == ["built\nwhole\n", "whole\n", "whole\n"]
    assert not list(cache.rglob("*.partial"))


def test_a_file_that_changes_while_it_is_read_is_not_cached(write, cache):
    file = write("a.txt", "first")
    with pytest.raises(UserError, match="changed while it was being read"):
        caching.cached("tokens", [file], None, lambda folder: write("a.txt", "first and more"))
    assert not entries(cache)


def test_an_unwritable_cache_names_the_variable(write, monkeypatch):
    monkeypatch.setenv("JAXLAYOUT_CACHE", str(write("a-file", "")))
    with pytest.raises(UserError, match="Set JAXLAYOUT_CACHE"):
        first_row(write("a.txt", "first text"))


def test_a_terminal_gets_a_bar_on_stderr_and_stdout_stays_clean(write, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    first_row(write("a.txt", "first text"))
    printed = capsys.readouterr()
    assert printed.out == "" and "Tokenising" in printed.err and "100%" in printed.err
