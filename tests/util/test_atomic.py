"""A file is replaced whole, and no draft outlives its writer for long."""

import subprocess
import sys

from ctrlfast._util.atomic import atomic_write


def test_replacing_a_file_keeps_its_mode_and_its_links(tmp_path):
    path, link = tmp_path / "modèle", tmp_path / "latest"
    path.write_bytes(b"earlier")
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"later")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"later", 0o600)


def test_the_draft_of_a_killed_writer_goes_with_the_next_write(tmp_path):
    script = (
        "import os, sys; from ctrlfast._util.atomic import atomic_write\n"
        "with atomic_write(sys.argv[1]): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=False)
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / ".mine.part").write_bytes(b"")
    with atomic_write(tmp_path / "next") as file:
        file.write(b"whole")
    assert {path.name for path in tmp_path.iterdir()} == {"next", ".mine.part"}


def test_a_live_draft_is_left_alone_even_once_its_file_is_closed(tmp_path):
    with atomic_write(tmp_path / "slow") as slow:
        slow.write(b"slow")
        slow.close()
        with atomic_write(tmp_path / "quick") as quick:
            quick.write(b"quick")
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {b"slow", b"quick"}
