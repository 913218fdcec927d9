"""Every class of every architecture, as transformers builds it on the meta device."""

from pathlib import Path

from support import families, slow
from support.program import PROGRAM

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


@slow
def test_transformers_loads_the_mtp_layers_of_qwen4(python, tmp_path):
    models = "qwen4", "qwen4_moe+ngrams"
    python("torch", SCRIPT.with_name("zoo.py"), "build", tmp_path / "zoo", "--only", *models)
    script = SCRIPT.with_name("transformers_mtp.py")
    python("torch", script, PROGRAM, tmp_path / "zoo", tmp_path, *models)
