"""Every class of every architecture, as transformers builds it on the meta device."""

from pathlib import Path

from support import families

SCRIPT = Path(__file__).with_name("transformers_families.py")


def test_families_fit_every_class(python, tmp_path):
    python("torch", SCRIPT, tmp_path / "cases.json.xz", "--all-classes")
    cases = families.load(tmp_path / "cases.json.xz")
    for name, stored in families.load(families.STORED).items():
        assert cases.pop(name) == stored, f"{name} has changed; see tests/data/families/README.md"
    assert len(cases) > 80
    for name, case in cases.items():
        (tmp_path / name).mkdir()
        if name.endswith("ForQuestionAnswering"):  # no rules describe these, so nothing is cut
            families.check_round_trip(case, tmp_path / name)
        else:
            families.check_round_trip(case, tmp_path / name, *families.degrees_of(case))
            families.check_model_in_memory(case, tmp_path / name)
