import errno
import json
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from itgen.errors import InputError
from itgen.report import output, write_report
from itgen.runs import folder

pytestmark = pytest.mark.slow

OLD = {"figures/a.png": b"a", "figures/b.png": b"b", "bounds.tex": b"tex", "report.html": b"old"}
NEW = {"figures/a.png": b"A", "bounds.tex": b"TEX", "report.html": b"new"}


def contents(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != output.MANIFEST)
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def test_the_runs_files_stay_as_they_were(report):
    assert all(path.read_bytes() == content for path, content in report.before.items())


def test_each_figure_is_a_pdf_a_png_and_an_image_in_tensorboard(report):
    figures = report.out / "figures"
    names = {path.stem for path in figures.iterdir()}
    assert {"certified-risk", "information", "sgld-gap-log", "pacbayes-patterns"} <= names
    events = EventAccumulator(str(report.out / "report-tensorboard")).Reload()
    for name in names:
        assert (figures / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert b"<svg" in (figures / f"{name}.svg").read_bytes()
        (image,) = events.Images(f"figures/{name}")
        assert image.encoded_image_string == (figures / f"{name}.png").read_bytes()
    (table,) = events.Tensors("report/bounds")
    assert re.search(rb"\nSGLD.*  [Cc]ertificate  ", table.tensor_proto.string_val[0])


def test_writing_again_gives_the_same_files_and_one_set_of_events(edited):
    run = edited("held-out")
    (run / "points.npz").unlink()
    versions = []
    for _ in range(2):
        write_report([run], run)
        versions.append({k: v for k, v in contents(run).items() if "tfevents" not in k})
    assert versions[0] == versions[1]
    assert len(list((run / "report-tensorboard").iterdir())) == 1


def test_a_new_report_removes_its_own_leftovers_only(tmp_path):
    output.write_files(tmp_path, OLD | {"figures/c.png": b"c"})
    mine = {"figures/mine.png": b"mine", "figures/c.png": b"retouched"}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    output.write_files(tmp_path, NEW)
    assert contents(tmp_path) == NEW | mine


@pytest.mark.parametrize("name", ["report.html", "bounds.tex", "figures", "figures/a.png"])
def test_a_users_file_is_refused_before_anything_is_written(tmp_path, snapshot, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="move it away"):
        output.write_files(tmp_path, NEW)
    assert snapshot(tmp_path) == before


def test_an_edited_file_is_the_users(tmp_path):
    output.write_files(tmp_path, OLD)
    (tmp_path / "bounds.tex").write_text("my caption")
    with pytest.raises(InputError, match=r"bounds\.tex was changed after"):
        output.write_files(tmp_path, NEW)
    assert contents(tmp_path) == OLD | {"bounds.tex": b"my caption"}


def test_a_full_disk_leaves_the_old_report(tmp_path, monkeypatch, snapshot):
    output.write_files(tmp_path, OLD)
    before, write = snapshot(tmp_path), folder.write_bytes

    def fill_up(path, content):
        if content == NEW["report.html"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(folder, "write_bytes", fill_up)
    with pytest.raises(InputError, match="No space left"):
        output.write_files(tmp_path, NEW)
    assert snapshot(tmp_path) == before


def test_a_write_that_was_cut_short_can_be_repeated(tmp_path, monkeypatch):
    output.write_files(tmp_path, OLD)
    replace = Path.replace

    def interrupted(path, target):
        if target.name == "bounds.tex":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        output.write_files(tmp_path, NEW)
    assert contents(tmp_path) == OLD | {"figures/a.png": b"A"}
    output.write_files(tmp_path, NEW)
    assert contents(tmp_path) == NEW


def test_a_manifest_cannot_claim_files_outside_the_report(tmp_path):
    output.write_files(tmp_path / "out", {"report.html": b"kept"})
    (tmp_path / "kept").write_bytes(b"kept")
    manifest = tmp_path / "out" / output.MANIFEST
    digests = json.loads(manifest.read_text())["files"]["report.html"]
    manifest.write_text(json.dumps({"files": {"report.html": digests, "../kept": digests}}))
    with pytest.raises(InputError, match="is damaged"):
        output.write_files(tmp_path / "out", NEW)
    assert (tmp_path / "kept").exists()


def test_an_out_that_is_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a folder"):
        output.write_files(tmp_path / "file", NEW)
