"""The tables of classes agree with transformers, and refuse none of its own models."""

import json
import re
from pathlib import Path

from support import slow
from support.program import PROGRAM, reshard

SCRIPT = Path(__file__).with_name("transformers_classes.py")
DATA = Path(__file__).parents[2] / "formats/family/data"
TABLE = json.loads((DATA / "classes.json").read_text())


@slow
def test_table_is_what_transformers_gives(python, tmp_path):
    python("torch", SCRIPT, "facts", tmp_path / "classes.json", *TABLE)
    assert json.loads((tmp_path / "classes.json").read_text()) == TABLE


@slow
def test_fp8_layers_are_what_the_loader_gives(python, tmp_path):
    python("torch", SCRIPT.with_name("transformers_fp8_layers.py"), tmp_path / "layers.json")
    assert (tmp_path / "layers.json").read_text() == (DATA / "fp8_layers.json").read_text()


def test_ordinary_models_are_exported(python, tmp_path):
    modules = ["bert", "clip", "gemma2", "gemma3", "llava", "roberta", "t5", "vit", "whisper"]
    python("torch", SCRIPT, "states", tmp_path / "states", *modules)
    states = list((tmp_path / "states").glob("*/state.safetensors"))
    assert len(states) > 80
    for state in states:
        reshard("convert", state, tmp_path / "out", "--to", "hf", "--dry-run")


@slow
def test_a_merged_classifier_has_the_class_that_transformers_loads(python, tmp_path):
    said = python("torch", SCRIPT.with_name("peft_classes.py"), PROGRAM, tmp_path)
    found = json.loads(said.splitlines()[-1])
    assert found["wrong"] == []
    assert len(found["right"]) > 150
    # MPNet and TIPS have the id as a constant, and the others have no text.
    exempt = re.compile("mpnet|vision|audio|hifigan|tipsv2|pp_doclayout|Evolla")
    listed = json.loads((DATA / "names.json").read_text())["built_on_padding"]
    assert sorted(kind for kind in found["padded"] if not exempt.search(kind)) == listed
