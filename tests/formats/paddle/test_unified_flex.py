"""Paddle's unified and flex checkpoints, against the real Trainers' files and Python's readers."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from support import DATA, logical, samples, structured
from support.job import Job
from support.paddle_files import assert_same_checkpoint, assert_same_facts, editing, load
from support.program import convert, fingerprint, refusal, report, reshard
from support.structured import expected_facts, exported_facts, logical_facts

UNIFIED = DATA / "paddle-unified"
FLEX = DATA / "paddle-flex"
ERNIE = FLEX / "ernie-tied/tp2-sharding2-v2"
MOE = FLEX / "ernie-moe/tp2"
SLICED = UNIFIED / "llama/sharding2-v2"
WHOLE = UNIFIED / "llama/pp2-sharding2-v1"
BOXED = FLEX / "llama/tp2-sharding2-v2"
HYBRID = samples.FOLDER / "llama/tp2-pp2-sharding2-v2"
SQUARE = "model.layers.1.self_attn.q_proj.weight"

each_sample = pytest.mark.parametrize(
    "sample", structured.SAMPLES, ids=lambda path: str(path.relative_to(DATA))
)


def copy(sample, tmp_path, with_config=True):
    if with_config and (sample.parent / "config.json").exists():
        shutil.copy(sample.parent / "config.json", tmp_path)
    folder = shutil.copytree(sample, tmp_path / "source")
    if not with_config:
        (folder / "config.json").unlink(missing_ok=True)
    return folder


def exported(source, tmp_path, *flags):
    return exported_facts(convert(source, tmp_path / "state.safetensors", *flags))


def header(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


# ---- Reading. ----


def test_all_samples_are_found():
    assert len(structured.SAMPLES) == 13


@each_sample
def test_sample_equals_what_the_trainer_had_in_memory(sample, tmp_path):
    assert_same_facts(exported(sample, tmp_path), expected_facts(sample))
    assert report("inspect", sample)["run"]["step"] == 2


@pytest.mark.parametrize("sample", [ERNIE, MOE, BOXED])
def test_our_python_reader_of_flex_is_right(sample):
    state = structured.read_flex(sample)
    assert_same_facts(logical_facts(state, structured.job_of(sample)), expected_facts(sample))


@pytest.mark.parametrize(
    ("version", "prefix"), [("2.6.2", ""), ("3.0.0", "model."), ("3.3.1-safetensors", "")]
)
def test_bare_folder(tmp_path, version, prefix):
    got = logical.read(convert(FLEX / f"plain/paddle-{version}", tmp_path / "out.safetensors"))
    assert set(got) == {f"{prefix}w", f"{prefix}b"}
    assert got[f"{prefix}w"].tolist() == np.arange(12).reshape(3, 4).tolist()
    assert got[f"{prefix}b"].tolist() == [0, 0x3F80, 0x4000, 0x4040]


@pytest.mark.parametrize("grid", [(1, 2, 1), (2, 1, 3), (2, 2, 2)])
def test_boxes_of_a_stacked_tensor(tmp_path, grid):
    whole = np.arange(2 * 4 * 6, dtype="f4").reshape(2, 4, 6)
    structured.write_distributed(tmp_path / "source", "experts", whole, grid)
    got = logical.read(convert(tmp_path / "source", tmp_path / "out.safetensors"))
    assert np.array_equal(got["experts"], whole)


def test_slice_that_the_index_does_not_name(tmp_path):
    """PaddleFormers' own loader takes only the indexed half of this tensor."""
    holders = [path for path in sorted(SLICED.glob("master_weights-*")) if SQUARE in header(path)]
    assert len(holders) == 2
    out = convert(SLICED, tmp_path / "out")
    master = structured.read_set(out, "master_weights")[SQUARE]
    expected = logical.read(SLICED.parent / "expected.safetensors")[f"{SQUARE}/master"]
    assert np.array_equal(master, expected)


def test_master_overrules_the_label_of_a_square_weight(tmp_path):
    source = copy(WHOLE, tmp_path)
    path = source / load(source / "model.safetensors.index.json")["weight_map"][SQUARE]
    weight = logical.read(path)[SQUARE]
    path.write_bytes(path.read_bytes().replace(weight.tobytes(), weight.T.tobytes()))
    assert_same_facts(exported(source, tmp_path), expected_facts(WHOLE))


def test_square_weight_without_evidence_is_refused(tmp_path):
    source = copy(WHOLE, tmp_path)
    for path in source.glob("master_weights*"):
        path.unlink()
    with editing(source / "optimizer.safetensors.index.json") as index:
        index["master_weights"] = False
    expected = {k: v for k, v in expected_facts(WHOLE).items() if not k.endswith("/master")}
    assert_same_facts(exported(source, tmp_path), expected)

    for path in source.glob("model-*"):  # now the other weights' shapes contradict the label
        path.write_bytes(path.read_bytes().replace(b'"format":"pt"', b'"format":"np"'))
        path.write_bytes(path.read_bytes().replace(b'"format": "pt"', b'"format": "np"'))
    assert "is square" in refusal(source, tmp_path / "out")


# ---- Without a config. ----


@pytest.mark.parametrize("sample", [BOXED, WHOLE])
@pytest.mark.parametrize("form", ["paddle-flex", "paddle-unified"])
def test_unfused_model_needs_no_config(tmp_path, sample, form):
    out = convert(copy(sample, tmp_path, with_config=False), tmp_path / "out", "--to", form)
    state = structured.read_flex(out) if "flex" in form else structured.read_unified(out, False)
    assert_same_facts(logical_facts(state), expected_facts(sample))


def test_fused_model_under_tp_needs_a_config(tmp_path):
    source = copy(ERNIE, tmp_path, with_config=False)
    assert "--config" in refusal(source, tmp_path / "out")
    assert "--config" in refusal(source / "model_state", tmp_path / "out")
    config = ERNIE.parent / "config.json"
    assert_same_facts(exported(source, tmp_path, "--config", config), expected_facts(ERNIE))


def test_hybrid_without_a_config_keeps_its_tied_names(tmp_path):
    source = samples.copy("llama-tied/single", tmp_path / "source")
    (source / "config.json").unlink()
    state = structured.read_unified(
        convert(source, tmp_path / "out", "--to", "paddle-unified"), False
    )
    assert np.array_equal(state["lm_head.weight"], state["llama.embed_tokens.weight"])
    expected = logical.read(samples.FOLDER / "llama-tied/expected.safetensors")
    assert logical.facts(state).items() >= {
        (key, fact) for key, fact in logical.facts(expected).items() if "_pow" not in key
    }


def test_split_hybrid_without_a_config_is_refused(tmp_path):
    source = samples.copy("llama/tp2", tmp_path / "source")
    (source / "config.json").unlink()
    for form in "paddle-flex", "paddle-unified":
        assert "no rule says" in refusal(source, tmp_path / "out", "--to", form)


# ---- Writing. ----


@pytest.mark.parametrize("sample", [ERNIE, MOE, SLICED, UNIFIED / "qwen2/tp2-pp2"])
@pytest.mark.parametrize("tp", [1, 2, 4])
def test_flex_is_written_for_the_new_tp(tmp_path, sample, tp):
    """Paddle's own loader leaves gate and up in the old degree's order."""
    out = convert(sample, tmp_path / "out", "--to", "paddle-flex", "--tp", tp)
    state = structured.read_flex(out)
    assert_same_facts(logical_facts(state, structured.job_of(sample)), expected_facts(sample))
    for key, _, ranks in structured.read_distributed(out / "master_weight"):
        if "up_gate_proj" in key:
            assert ranks == (1 if ".experts." in key else tp)


@pytest.mark.parametrize("sample", [MOE, FLEX / "llama/tp2-pp2"])
@pytest.mark.parametrize("part", ["model_state", "optimizer_state", "master_weight"])
def test_flex_metadata_is_the_trainers(tmp_path, sample, part):
    def described(folder):
        metadata = structured.unpickle(folder / part / "0.metadata")
        chunks = {
            key: sorted(sorted(vars(chunk).items()) for chunk in chunks)
            for key, chunks in metadata.state_dict_metadata.items()
        }
        storage = sorted(sorted(vars(index).items()) for index in metadata.storage_metadata)
        return chunks, storage, metadata.flat_mapping

    through = convert(sample, tmp_path / "state.safetensors")
    ours = convert(through, tmp_path / "out", "--to", "paddle-flex", "--tp", 2)
    assert described(ours) == described(sample)


@pytest.mark.parametrize(
    "name",
    [
        "llama/pp2-sharding2-v1",
        "qwen2/tp2-pp2",
        "nlp-llama-fused/tp2-sharding2-v2",
        "ernie-moe/sharding2-v1",
    ],
)
def test_unified_tensors_are_the_trainers(tmp_path, name):
    def described(folder, stem):
        headers = [header(path) for path in folder.glob(f"{stem}-*")]
        labels = {each.pop("__metadata__")["format"] for each in headers}
        types = {key: entry["dtype"] for each in headers for key, entry in each.items()}
        return labels, types, logical.facts(structured.read_set(folder, stem))

    sample = UNIFIED / name
    through = convert(sample, tmp_path / "state.safetensors")
    ours = convert(through, tmp_path / "out", "--like", sample)
    for stem in "model", "optimizer", "master_weights":
        assert described(ours, stem) == described(sample, stem)
        assert len(list(ours.glob(f"{stem}-*"))) == 1
    assert load(ours / "optimizer.safetensors.index.json")["master_weights"] is True


@pytest.mark.parametrize(
    ("dialect", "prefix", "state_file", "flag"),
    [
        ("paddlenlp", "llama", "trainer_state.json", "--unified_checkpoint true"),
        ("paddleformers-0.4", "llama", "trainer_state.json", "--pipeline_parallel_degree 2"),
        ("paddleformers", "model", "trainer_state.bin", "--pipeline_model_parallel_size 2"),
    ],
)
def test_dialect_chooses_the_trainer(tmp_path, dialect, prefix, state_file, flag):
    out = tmp_path / "out"
    flags = ["--to", "paddle-unified", "--dialect", dialect, "--pp", 2]
    assert flag in report("convert", HYBRID, out, *flags)["resume_with"]
    state = structured.read_unified(out, saved_as_hf=prefix == "model")
    assert f"{prefix}.norm.weight" in state
    expected = {k: v for k, v in logical.expected("llama").items() if not k.endswith("_pow")}
    assert_same_facts(logical_facts(state, Job()), logical.facts(expected))
    fields = load(HYBRID / "trainer_state.json")
    if state_file.endswith(".bin"):
        pickled = structured.unpickle(out / state_file)
        assert pickled.origin == "paddleformers.trainer.trainer_callback"
        assert vars(pickled) == {key: value for key, value in fields.items() if value is not None}
    else:
        assert load(out / state_file) == fields


@pytest.mark.parametrize("form", ["paddle-flex", "paddle-unified"])
def test_paddlenlp_is_the_default_again_for_hybrid(tmp_path, form):
    there = convert(HYBRID, tmp_path / "there", "--to", form, "--dialect", "paddleformers")
    name = "llama/pp2-sharding2-v1"
    back = convert(there, tmp_path / "back", *samples.JOBS[name].flags())
    assert_same_checkpoint(back, samples.FOLDER / name)


def test_pickled_trainer_state_becomes_json(tmp_path):
    out = convert(BOXED, tmp_path / "out", "--to", "paddle")
    assert load(out / "trainer_state.json") == vars(
        structured.unpickle(BOXED / "trainer_state.bin")
    )


@pytest.mark.parametrize("form", ["paddle-flex", "paddle-unified"])
def test_weights_only(tmp_path, form):
    out = convert(MOE, tmp_path / "out", "--to", form, "--weights-only")
    expected = {key: fact for key, fact in expected_facts(MOE).items() if "/" not in key}
    assert_same_facts(exported(out, tmp_path), expected)


def test_paddlenlps_weights_alone_are_not_taken_for_hf(tmp_path):
    sample = UNIFIED / "nlp-llama-fused/tp2-sharding2-v2"
    source = copy(sample, tmp_path)
    (source / "scheduler.pdparams").unlink()  # or it would be a save that has lost its optimizer
    for path in [*source.glob("master_weights*"), *source.glob("optimizer*")]:
        path.unlink()
    expected = {key: fact for key, fact in expected_facts(sample).items() if "/" not in key}
    assert_same_facts(exported(source, tmp_path), expected)


@pytest.mark.parametrize(
    ("sample", "flags", "words"),
    [
        (WHOLE, "--dialect nlp", "it has paddlenlp, paddleformers, paddleformers-0.4"),
        (ERNIE, "--fuse none", "no choice of fusion"),
        (ERNIE, "--to paddle-unified --tp 2", "--to paddle-flex"),
        (ERNIE, "--tp 3", "tp can be 1, 2, 4"),
    ],
)
def test_impossible_request(tmp_path, sample, flags, words):
    assert words in refusal(sample, tmp_path / "out", *flags.split())


# ---- diff and the fingerprint. ----


@pytest.fixture(scope="module")
def one_state(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_state")
    forms = ["paddle", "native", "safetensors", "paddle-unified", "paddle-flex"]
    ours = [convert(BOXED, folder / form, "--to", form) for form in forms]
    return [*ours, *(path for path in structured.SAMPLES if "llama" in path.parent.name)]


def test_one_state_is_equal_in_every_format(one_state):
    assert len({fingerprint(checkpoint) for checkpoint in one_state}) == 1
    for checkpoint in one_state:
        reshard("diff", SLICED, checkpoint)


def flip_a_bit(rows):
    rows.view("u1")[1, 2] ^= 1


def swap_two_rows(rows):
    rows[[0, 1]] = rows[[1, 0]]


@pytest.mark.parametrize("change", [flip_a_bit, swap_two_rows])
@pytest.mark.parametrize("sample", [SLICED, BOXED])
def test_small_change_is_noticed(tmp_path, sample, change):
    source = copy(sample, tmp_path)
    name = "model.layers.0.self_attn.o_proj.weight"
    rows = logical.read(sample.parent / "expected.safetensors")[f"{name}/moment2"][:2].copy()
    before = rows.tobytes()
    (path,) = (path for path in source.rglob("*.*") if before in path.read_bytes())
    change(rows)
    path.write_bytes(path.read_bytes().replace(before, rows.tobytes()))
    assert name in reshard("diff", source, WHOLE, status=1).stdout
    assert fingerprint(source) != fingerprint(WHOLE)


def test_a_fused_model_of_paddlenlp_goes_to_flex_under_tp(tmp_path):
    source = samples.FOLDER / "gpt/tp2"
    reshard("diff", source, convert(source, tmp_path / "flex", "--to", "paddle-flex"))


# ---- Damage, and variants that cannot be exact. ----

FILES = [
    (SLICED, "model-00001-of-00001.safetensors"),
    (SLICED, "optimizer-00001-of-00002.safetensors"),
    (SLICED, "master_weights-00002-of-00002.safetensors"),
    (SLICED, "model.safetensors.index.json"),
    (SLICED, "optimizer.safetensors.index.json"),
    (SLICED, "master_weights.safetensors.index.json"),
    (UNIFIED / "qwen2/tp2-sharding2-v2", "training_args.bin"),
    (BOXED, "model_state/0.metadata"),
    (BOXED, "optimizer_state/0.metadata"),
    (BOXED, "optimizer_state/3_0.distcp"),
    (BOXED, "master_weight/0_0.distcp"),
]


@pytest.mark.parametrize(("sample", "name"), FILES)
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_damaged_file_is_named(tmp_path, sample, name, damage):
    path = copy(sample, tmp_path) / name
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-9])
    else:
        path.unlink()
    assert name in refusal(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(
    ("sample", "name", "foreign"),
    [
        (
            SLICED,
            "optimizer-00002-of-00002.safetensors",
            WHOLE / "optimizer-00002-of-00004.safetensors",
        ),
        (WHOLE, "model-00001-of-00002.safetensors", WHOLE / "model-00002-of-00002.safetensors"),
        (BOXED, "master_weight/1_0.distcp", ERNIE / "master_weight/1_0.distcp"),
        (BOXED, "optimizer_state/0.metadata", MOE / "optimizer_state/0.metadata"),
        (BOXED, "model_state/0.metadata", BOXED / "scheduler.pdparams"),
        (BOXED, "trainer_state.bin", BOXED / "scheduler.pdparams"),
    ],
)
def test_foreign_file_is_named(tmp_path, sample, name, foreign):
    shutil.copy(foreign, copy(sample, tmp_path) / name)
    assert name in refusal(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("folder", ["model_state", "optimizer_state", "master_weight"])
def test_missing_folder_is_named(tmp_path, folder):
    shutil.rmtree(copy(BOXED, tmp_path) / folder)
    assert f"{folder} is missing" in refusal(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("change", ["moved", "removed", "added"])
def test_index_that_disagrees_with_the_files(tmp_path, change):
    name = "master_weights.safetensors.index.json"
    with editing(copy(WHOLE, tmp_path) / name) as index:
        files = index["weight_map"]
        others = set(files.values()) - {files[SQUARE]}
        files[f"{SQUARE}2" if change == "added" else SQUARE] = min(others)
        if change == "removed":
            del files[SQUARE]
    assert name in refusal(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("optimizer.shard00_moe00.safetensors", "use_expert_parallel"),
        ("peft_model-00001-of-00001.safetensors", "LoRA"),
    ],
)
def test_other_variants_are_refused(tmp_path, name, words):
    safetensors.numpy.save_file({}, copy(WHOLE, tmp_path) / name)
    assert words in refusal(tmp_path / "source", tmp_path / "out")
