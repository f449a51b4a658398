import zipfile
from pathlib import Path

import numpy as np
import pytest

from kernwright import InvalidArgumentError
from kernwright.cli.arrays import read_inputs, write_outputs

A, B = np.arange(6, dtype="f4").reshape(2, 3).T, np.array([7])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lr=0.1").mkdir()
    np.save("lr=0.1/a.npy", A)
    np.save("a=1.npy", A)
    np.savez("lr=0.1/both.npz", a=A, b=B, label=B)
    np.savez_compressed("unnamed.npz", A)
    np.savez("objects.npz", a=np.array([{}]))
    Path("short.npz").write_bytes(Path("unnamed.npz").read_bytes()[:-9])
    with zipfile.ZipFile("boastful.npz", "w") as archive, archive.open("a.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["lr=0.1/a.npy"], {"a": A}),
        (["a=1.npy"], {"a": A}),
        (["a=a=1.npy"], {"a": A}),
        (["unnamed.npz"], {"a": A}),
        (["lr=0.1/both.npz"], {"a": A}),
        (["lr=0.1/both.npz"], {"a": A, "b": B}),
        (["a=unnamed.npz", "b=lr=0.1/both.npz"], {"a": A, "b": B}),
    ],
)
def test_ways_to_give_inputs(settings, expected):
    np.testing.assert_equal(read_inputs(settings, list(expected)), expected)


@pytest.mark.parametrize(
    ("setting", "names", "message"),
    [
        ("lr=0.1/both.npz", "x", r"\['a', 'b', 'label'\]; expected one array, or one named 'x'"),
        ("unnamed.npz", "ab", "one of the model's inputs: 'a', 'b'"),
        ("objects.npz", "a", "file of numbers"),
        ("short.npz", "a", "an .npz file"),
        ("boastful.npz", "a", "cut short"),
    ],
)
def test_bad_archives(setting, names, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read_inputs([setting], list(names))


def test_outputs_are_replaced_together_or_not_at_all():
    write_outputs({"a": A}, Path("out"))
    Path("out/b.npy").mkdir()
    with pytest.raises(IsADirectoryError):
        write_outputs({"a": B, "b": B}, Path("out"))
    np.testing.assert_array_equal(np.load("out/a.npy"), A)
