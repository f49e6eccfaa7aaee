"""A disk and a bucket do the same, call for call."""

import pytest

from jaxlayout import store
from jaxlayout.errors import UserError


def test_files_are_written_listed_and_read_in_part(place):
    folder = store.as_path(place) / "a#b?c%41 é"
    files = store.of(folder)
    files.write_files(folder, {"one.txt": b"0123456789", "below/two#.txt": b"", "below/.hidden": b"x"})
    assert sorted(child.name for child in folder.iterdir()) == ["below", "one.txt"]
    assert (folder / "below").is_dir() and not (folder / "below").is_file() and not (folder / "one").exists()
    assert (folder / "below/two#.txt").is_file() and not (folder / "one.txt").is_dir()
    assert [(file.path.name, file.size) for file in files.walk(folder)] == [
        (".hidden", 1),
        ("two#.txt", 0),
        ("one.txt", 10),
    ]
    assert files.read(folder / "one.txt", 2, 5) == b"234"
    assert files.read_files(folder, ["one.txt", "none"]) == {"one.txt": b"0123456789", "none": None}
    with files.open(files.stat(folder / "one.txt")) as file:
        file.seek(-3, 2)
        assert file.read() == b"789"
    assert b"".join(files.blocks(folder / "one.txt")) == b"0123456789"
    for missing in ("none", "below"):
        with pytest.raises(FileNotFoundError):
            files.stat(folder / missing)


def test_patterns_match_as_in_a_shell(place):
    folder = store.as_path(place)
    files = store.of(folder)
    files.write_files(folder, dict.fromkeys(["a.txt", ".b.txt", "c.bin", "d/e.txt", "d/f/g.txt"], b"x"))
    for pattern, names in {"*.txt": "a", "**/*.txt": "aeg", "d": "eg", "d/?": "g", "c.bin": "c"}.items():
        assert "".join(file.path.name[0] for file in files.glob(folder / pattern)) == names, pattern


def test_a_file_is_replaced_added_to_moved_and_deleted(place):
    path = store.as_path(place) / "log"
    files = store.of(path)
    files.replace_file(path, "old\n")
    files.replace_file(path, "one\n")
    files.append(path, "two\n")
    files.move(path, path.with_name("moved"))
    assert not path.exists() and path.with_name("moved").read_text() == "one\ntwo\n"
    files.delete(path.with_name("moved"))
    assert not list(path.parent.iterdir())


def test_a_folder_counts_only_once_it_is_published(place):
    path = store.as_path(place) / "7"
    files = store.of(path)
    files.write_files(files.stage(path), {"killed": b"x"})
    assert not (path.exists() and files.is_whole(path)) and not files.is_taken(path)
    staging = files.stage(path)
    files.write_files(staging, {"kept": b"x"})
    files.publish(staging, path, b"done")
    assert files.is_whole(path) and sorted(c.name for c in path.iterdir()) == [store.COMMIT_FILE, "kept"]
    with pytest.raises(UserError, match="already exists"):
        files.stage(path)
    files.remove(path)
    assert not list(path.parent.iterdir())


@pytest.mark.core
def test_one_holder_has_a_folder_at_a_time(place, monkeypatch):
    monkeypatch.setenv("JAXLAYOUT_STORE_PATIENCE", "8")
    folder = store.as_path(place) / "run"
    first, second = (store.of(folder).lock(folder) for _ in range(2))
    first.take()
    for attempt in (second.take, second.refuse_if_held):
        with pytest.raises(UserError, match="Another run"):
            attempt()
    first.release()
    second.take()
    second.release()
    assert not folder.exists()
