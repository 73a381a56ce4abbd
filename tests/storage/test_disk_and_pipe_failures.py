"""A disk or a command that gives no answer is never taken for an absent, empty or damaged file."""

import errno
import os

import pytest

from jaxenc.errors import StorageError, UnitError
from jaxenc.storage import locations, streams
from jaxenc.storage.store import Store


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.write("a", b"123")
    store.write("inner/b", b"")
    return store


def test_sizes(store):
    assert (store.sizes(), store.sizes("inner"), store.sizes("absent")) == ({"a": 3}, {"b": 0}, {})
    assert [store.size(name) for name in ("a", "inner/b", "absent", "a/b")] == [3, 0, None, None]
    assert locations.stamps([store.path("absent")]) == [None]


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize(
    ("call", "ask"),
    [
        ("stat", lambda store: store.sizes()),
        ("stat", lambda store: store.size("a")),
        ("stat", lambda store: locations.size_of(store.path("a"))),
        ("stat", lambda store: locations.stamps([store.path("a")])),
        ("stat", lambda store: locations.is_folder(store.path("inner"))),
        ("listdir", lambda store: store.names()),
        ("scandir", lambda store: locations.list_folder(store.url)),
        ("link", lambda store: store.write("new", b"", replace=False)),
    ],
    ids=range(8),
)
def test_a_failed_call_raises(store, call, ask, code):
    with pytest.raises(StorageError, match=os.strerror(code)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, call, failing(code))
        ask(store)


def test_a_folder_whose_stat_fails_is_not_taken_for_a_file(tmp_path):
    entry = type("Entry", (), {"name": "cats", "path": "cats", "is_dir": failing(errno.ESTALE)})()
    with pytest.raises(StorageError):
        locations._leads_to_folder(entry)
    (tmp_path / "loop").symlink_to("loop")
    assert locations.list_folder(str(tmp_path)) == [("loop", False)]


def test_without_hard_links_the_first_writer_still_wins(store, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    assert [store.write("new", data, replace=False) for data in (b"1", b"2")] == [True, False]
    monkeypatch.setattr(os, "lstat", failing(errno.ESTALE))
    with pytest.raises(StorageError):
        store.write("new", b"3", replace=False)
    assert store.read("new") == b"1"


@pytest.mark.parametrize(
    ("command", "cause"),
    [("true", "without any output"), ("echo x; exit 3", "status 3"), ("sleep 60", "printed nothing")],
)
def test_a_failed_pipe(command, cause):
    timeout = 0.2 if "sleep" in command else 60
    with pytest.raises(StorageError, match=cause), streams.open_uncached(f"pipe:{command}", timeout) as file:
        file.read()


@pytest.mark.parametrize(("status", "cause"), [(22, "status 22"), (0, "not a tar")])
def test_an_error_page_is_blamed_on_the_command_if_that_fails(status, cause):
    url = f"pipe:head -c 200000 /dev/zero; exit {status}"
    with pytest.raises(UnitError, match=cause), streams.open_uncached(url, 60) as file:
        file.read(512)
        raise UnitError("not a tar")
