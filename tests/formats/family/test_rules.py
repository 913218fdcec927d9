"""--rules: the example of docs/families.md, and mistakes in rules."""

import json
import re

import numpy as np
import pytest

from support import ROOT, paddle_model
from support.job import Job
from support.paddle_files import assert_same_checkpoint, load, save
from support.paddle_model import is_scalar, trained
from support.program import convert, fingerprint, refusal, reshard

pytestmark = pytest.mark.every_case

MANUAL = ROOT / "docs" / "families.md"
CONFIG, RULES = (
    json.loads(b) for b in re.findall(r"```json\n(.*?)```", MANUAL.read_text(), re.S)[:2]
)
WIDTH, INNER, WORDS = CONFIG["width"], CONFIG["inner"], CONFIG["words"]


def part(parameter, cut):
    state = {s: a if is_scalar(s) else cut(a) for s, a in parameter.state.items()}
    return parameter.but(weight=cut(parameter.weight), state=state, split=True)


def stage_parameters(blocks, rank, job):
    """What the manual's model holds on one rank, written out without any rules."""

    def rows(array):
        return np.split(array, job.tp)[rank].copy()

    def halves(array):
        return np.concatenate([np.split(h, job.tp, -1)[rank] for h in np.split(array, 2, -1)], -1)

    cell = []
    if 0 in blocks:
        cell.append(part(trained("mixer.table.weight", (WORDS, WIDTH), "embedding_0.w_0"), rows))
    for local, block in enumerate(blocks):
        name, first, second = (
            f"mixer.blocks.{block}",
            f"linear_{2 * local}",
            f"linear_{2 * local + 1}",
        )
        cell += [
            part(trained(f"{name}.both.weight", (WIDTH, 2 * INNER), f"{first}.w_0"), halves),
            part(trained(f"{name}.both.bias", (2 * INNER,), f"{first}.b_0"), halves),
            part(trained(f"{name}.out.weight", (INNER, WIDTH), f"{second}.w_0"), rows),
            trained(f"{name}.out.bias", (WIDTH,), f"{second}.b_0"),
        ]
    return [p.but(split=p.split and job.tp > 1) for p in cell]


def write(folder, job):
    stages = np.split(np.arange(CONFIG["blocks"]), job.pp)
    cells = {
        (rank, stage): stage_parameters(list(blocks), rank, job)
        for rank in range(job.tp)
        for stage, blocks in enumerate(stages)
    }
    paddle_model.write(folder, cells, job)
    save(folder / "config.json", CONFIG | {"tensor_parallel_degree": job.tp})
    return folder


def rules_file(folder, rules):
    save(folder / "rules.json", rules)
    return folder / "rules.json"


def test_example_changes_tp_and_pp(tmp_path):
    rules = rules_file(tmp_path, RULES)
    current = write(tmp_path / "source", Job(tp=2))
    assert "mixer.table.weight" in refusal(current, tmp_path / "out", "--tp", 4)
    for step, job in enumerate([Job(), Job(tp=4, pp=2, sharding=2, strategy="v2"), Job(tp=2)]):
        current = convert(current, tmp_path / f"got{step}", *job.flags(), "--rules", rules)
        assert_same_checkpoint(current, write(tmp_path / f"expected{step}", job))


def test_native_needs_no_rules_to_be_read(tmp_path):
    rules = rules_file(tmp_path, RULES)
    source = write(tmp_path / "source", Job(tp=2))
    native = convert(source, tmp_path / "native", "--to", "native", "--tp", 4, "--rules", rules)
    whole = convert(source, tmp_path / "a.safetensors", "--rules", rules)
    assert fingerprint(convert(native, tmp_path / "b.safetensors")) == fingerprint(whole)
    reshard("diff", native, whole)


def test_extending_a_built_in_family(tmp_path):
    save(tmp_path / "config.json", paddle_model.config(Job()))
    gain = {"name": "model.layers.{layer}.gain", "shape": ["hidden"]}
    stored = {"gain": {"kind": "gain", "after": "o"}}
    rules = {"extends": "llama", "parameters": {"gain": gain}}
    rules = rules_file(tmp_path, rules | {"dialects": {"paddlenlp": {"tensors": stored}}})
    out = tmp_path / "out"
    reshard(
        "synth", tmp_path / "config.json", out, "--to", "paddle", "--sharding", 2, "--rules", rules
    )
    meta = json.loads((out / "model_meta.json").read_text())
    names = list(meta["sharding_metas"]["tp00_pp00"]["structure_name_mapping"].items())
    assert names[4:6] == [
        ("llama.layers.0.self_attn.o_proj.weight", "linear_3.w_0"),
        ("llama.layers.0.gain", "gain_0.w_0"),
    ]


def test_rename_takes_whole_components(tmp_path):
    save(tmp_path / "config.json", paddle_model.config(Job()))
    patch = {"name": "vision_model.patch.weight", "shape": ["hidden"], "stage": "embedding"}
    dialect = {"tensors": {"patch": {"kind": "patch"}}, "rename": {"layernorm.": "norm."}}
    rules = {"extends": "llama", "parameters": {"patch": patch}, "dialects": {"paddlenlp": dialect}}
    flags = ["--to", "paddle", "--rules", rules_file(tmp_path, rules)]
    reshard("synth", tmp_path / "config.json", tmp_path / "out", *flags)
    names = load(tmp_path / "out" / "model_state.pdparams")
    assert "vision_model.patch.weight" in names
    assert "llama.layers.0.input_norm.weight" in names  # text that is no component is still found


def changed(path, value):
    rules = place = json.loads(json.dumps(RULES))
    *parents, last = path.split("/")
    for key in parents:
        place = place[key]
    place[last] = value
    return rules


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("parameters/table/spilt", 0, '"spilt" is not a field'),
        ("parameters/table/stage", "first", "embedding layer norm head"),
        ("parameters/table/split", 2, '"split" must be'),
        ("parameters/table/shape", ["config.wordz", 8], "needs wordz"),
        ("parameters/table/shape", ["words", 8], "config.words"),
        ("parameters/out/shape", ["config.width", "config.width"], "has shape [6, 8]"),
        ("dialects/paddlenlp/tensors/both/holds", ["left", "nothing"], '"both"'),
        ("dialects/paddlenlp/tensors/out/kind", "dense", "--like"),
        ("extends", "lama", "llama"),
    ],
)
def test_mistakes_are_named(tmp_path, path, value, words):
    rules = rules_file(tmp_path, changed(path, value))
    source = write(tmp_path / "source", Job(tp=2))
    assert words in refusal(source, tmp_path / "out", "--pp", 2, "--rules", rules)
