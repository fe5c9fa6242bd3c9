"""Default schedules use a family of instructions only after it has passed on a real GPU."""

import shutil

import pytest

from tuning import records
from tuning.gpu import instructions
from workbench import ir

WGMMA = [name for name in instructions.cases(False) if name.startswith("wgmma")]


def test_the_packages_proven_families_have_passed_in_the_records():
    folders = records.card_folders()
    assert set(ir.PROVEN_INSTRUCTIONS) <= set(instructions.proven(folders))
    assert not [folder for folder in folders if "fake" in folder.name]


@pytest.mark.parametrize(
    ("last", "on_another_card", "is_proven"),
    [
        ({"passed": 5}, {"skipped": 1}, True),
        ({"passed": 5}, {"error": "a hang"}, False),
        ({"skipped": 1}, {"passed": 5}, False),
        ({"error": "a wrong result"}, {"passed": 5}, False),
    ],
)
def test_a_family_needs_all_its_cases_on_one_card_and_no_failure(tmp_path, last, on_another_card, is_proven):
    folders = tmp_path / "one", tmp_path / "another"
    one, another = (records.Record.of(folder, "instructions") for folder in folders)
    for name in WGMMA[:-1]:
        one.add({"case": name, "passed": 5, "families": ["bulk", "wgmma"]})
    one.add({"case": WGMMA[-1], "families": ["wgmma"], **last})
    another.add({"case": WGMMA[-1], **on_another_card})
    assert instructions.proven(folders) == ["wgmma", "bulk"] * is_proven


def test_timed_kernels_prove_a_family_until_one_of_its_cases_fails(tmp_path):
    for path in (records.DATA / "h100-80gb-hbm3").glob("targets.*"):
        shutil.copy(path, tmp_path)
    record = records.Record.of(tmp_path, "instructions")
    record.add({"case": "mma int8", "passed": 5})
    assert "mma" in instructions.proven([tmp_path])
    record.add({"case": "mma tf32", "error": "a wrong result"})
    assert "mma" not in instructions.proven([tmp_path])
