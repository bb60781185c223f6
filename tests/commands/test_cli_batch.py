"""Many files, and what disks and terminals can do to a run. --sigma 0 spares the network."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import ENVIRONMENT, files, load, random_pixels, save

from oslo_ext.atomic import atomic_path
from oslo_ext.models.drunet import SphereDRUNet

PHOTO = random_pixels((8, 16, 3))


def test_a_folder_goes_on_past_a_bad_file_and_resumes(run, monkeypatch):
    loads, pretrained = [], SphereDRUNet.pretrained
    monkeypatch.setattr(
        SphereDRUNet, "pretrained", lambda name: loads.append(1) or pretrained(name)
    )
    good = ["a.png", "day 2/a.png", "Åre 雪.PNG"]
    for index, name in enumerate(good):
        save(Path("in", name), PHOTO // (index + 1))
    for name in ("b.jpg", "notes.txt", "._a.png"):
        Path("in", name).write_text("text")

    printed = run(
        "denoise in -o in/out --sigma 0", error="3 written, 0 skipped, 1 failed: in/b.jpg"
    )
    assert "notes.txt" in printed.err
    assert (files("in/out"), len(loads)) == (good, 1)
    for name in good:
        np.testing.assert_array_equal(load(Path("in/out", name)), load(Path("in", name)))

    save(Path("in/b.jpg"), PHOTO)
    Path("in/out/a.png").write_text("mine")
    assert "1 written, 3 skipped" in run("denoise in -o in/out --sigma 0 --skip-existing").out
    run("denoise in -o in/out --sigma 0", error="4 failed")
    assert Path("in/out/a.png").read_text() == "mine"
    assert "4 written" in run("denoise in -o in/out --sigma 0 --overwrite").out
    np.testing.assert_array_equal(load(Path("in/out/a.png")), PHOTO)


def test_two_inputs_never_land_on_one_output(run):
    for name in ("one/a.png", "two/a.png"):
        save(Path(name), PHOTO)
    run("denoise one two -o out --overwrite", error="would both be written to out/a.png")
    assert files() == ["one/a.png", "two/a.png"]


def test_a_full_disk_leaves_the_old_file(run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = save(Path("in.png"), PHOTO).read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    run("denoise in.png -o in.png --sigma 0 --overwrite", error="in.png: No space left")
    assert (files(), Path("in.png").read_bytes()) == (["in.png"], before)


def test_a_preview_replaces_an_earlier_one_or_goes_into_a_folder(run):
    save(Path("in.png"), PHOTO)
    Path("look.png").touch()
    for preview in ("look.png", "look.png", "looks.v2/"):
        run(f"denoise --preview {preview} in.png -o out.png --sigma 0 --overwrite")
    assert files() == ["in.png", "look.png", "looks.v2/in.png.preview.png", "out.png"]


def test_a_preview_that_fails_is_named_and_hides_no_warning(run, monkeypatch):
    def full_after_one(descriptor):
        if Path("out.jpg").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    save(Path("in.png"), random_pixels((8, 16, 4)))
    monkeypatch.setattr(os, "fsync", full_after_one)
    printed = run("denoise in.png -o out.jpg --sigma 0 --preview a.png", error="a.png: No space")
    assert "does not carry over the alpha channel" in printed.err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_only_whole_files(run, monkeypatch, stop):
    for name in "abcdef":
        save(Path("in", f"{name}.png"), PHOTO)
    stops = [stop]
    monkeypatch.setattr(os, "fsync", lambda _: stops and os.kill(os.getpid(), stops.pop()))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        run("denoise in -o out --sigma 0", error="interrupted")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert files("out") in (["a.png"], ["a.png", "b.png"])
    for name in files("out"):
        np.testing.assert_array_equal(load(Path("out", name)), PHOTO)


def test_torchrun_splits_a_folder_and_one_failure_stops_no_rank(tmp_path):
    for name in "bcde":
        save(tmp_path / "in" / f"{name}.png", PHOTO)
    (tmp_path / "in" / "a.png").write_text("text")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    done = subprocess.run(
        [sys.executable, *f"{launch} -m oslo_ext denoise in -o out --sigma 0".split()],
        cwd=tmp_path,
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.count("4 written, 0 skipped, 1 failed") == 1
    assert done.stdout.count("->") == 4
    assert files(tmp_path / "out") == [f"{name}.png" for name in "bcde"]


@pytest.mark.parametrize("command", ["info", "denoise in -o out --sigma 0"])
def test_a_closed_pipe_is_no_error(run, monkeypatch, command):
    for name in "ab":
        save(Path("in", f"{name}.png"), PHOTO)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert run(command).err == ""
    assert files("out") == ([] if command == "info" else ["a.png", "b.png"])


def test_a_full_standard_output_fails_no_file_but_fails_a_report(run, monkeypatch):
    for name in "ab":
        save(Path("in", f"{name}.png"), PHOTO)
    for command, error in (("denoise in -o out --sigma 0", None), ("info", "No space")):
        with open("/dev/full", "w") as full, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", full)
            assert run(command, error=error).err.count("standard output: No space") == 1
    assert files("out") == ["a.png", "b.png"]


def test_include_picks_files_by_name_or_folder(run):
    for name in ("1_colour.png", "1_Depth.png", "a/ir/2.png", "a/depth/2.png"):
        save(Path("in", name), PHOTO[..., 0] if "epth" in name else PHOTO)
    run("depth in -o out --sigma 0 --include *_depth.png --include depth/*")
    assert files("out") == ["1_Depth.png", "a/depth/2.png"]


def test_pipes_loops_and_unreadable_folders_fail_by_themselves(run, monkeypatch):
    def guarded(function):
        def call(path="."):
            if str(path) == "in/locked":  # a mode would not stop root
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return function(path)

        return call

    for name in ("locked/a.png", "z/a.png"):
        save(Path("in", name), PHOTO)
    os.mkfifo("in/pipe.png")
    os.mkfifo("in/pipe.fits")
    for name, target in (("loop.png", "loop.png"), ("loop", "loop"), ("up", "."), ("no.png", "x")):
        Path("in", name).symlink_to(target)
    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    printed = run("denoise in -o out --sigma 0", error="1 written, 0 skipped, 5 failed")
    assert "in/locked: Permission denied" in printed.err
    assert "in/pipe.png is not a plain file" in printed.err
    assert files("out") == ["z/a.png"]


def test_names_cannot_steer_the_terminal(run):
    save(Path("in/a\x1b[2J\n\x9b.png"), PHOTO)
    Path("in/b\x1b]0;\a.png").write_text("text")
    printed = run("denoise in -o out --sigma 0", error="1 failed")
    assert r"in/a\x1b[2J\n\x9b.png -> " in printed.out
    assert (printed.out + printed.err).replace("\n", "").isprintable()


def test_the_outputs_of_a_private_file_are_private(run):
    save(Path("in.png"), PHOTO).chmod(0o400)
    run("denoise in.png -o out/ --sigma 0 --preview")
    assert [path.stat().st_mode & 0o777 for path in Path("out").iterdir()] == [0o600] * 2


def test_a_replaced_file_keeps_its_mode_its_owner_and_the_links_to_it(run):
    save(Path("in.png"), PHOTO)
    old = save(Path("store/old.png"), PHOTO // 2)
    old.chmod(0o664)
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(old, *owner)
    os.utime(old, (0, 0))
    Path("link.png").symlink_to(old)
    run("denoise in.png -o link.png --sigma 0 --overwrite")
    status = old.stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o664, *owner)
    assert Path("link.png").is_symlink() and status.st_mtime > 0
    np.testing.assert_array_equal(load(old), PHOTO)


def test_a_killed_runs_partial_file_is_removed_and_another_writers_is_not(run):
    save(Path("in/a.png"), PHOTO)
    Path("out").mkdir()
    with pytest.raises(KeyError), atomic_path("out/a.png") as left:
        raise KeyError
    left.write_text("half")
    with atomic_path("out/b.png"):
        run("denoise in -o out --sigma 0")
    assert files("out") == ["a.png", "b.png"]
