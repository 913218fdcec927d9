"""Every Megatron dialect has a judge at TP 2, and docs/models.md names it.

megatron_families.py describes the judges. RESHARD_ZOO names a folder in which the tiny models are
kept between runs.
"""

import json
import os
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from support import hub, slow
from support.program import convert, refusal, report, reshard

pytestmark = pytest.mark.every_case
HERE = Path(__file__).parent
TABLE = HERE.parents[1] / "docs" / "models.md"
ZOO, VARIANTS = map(runpy.run_path(str(HERE / "zoo.py")).get, ["ZOO", "VARIANTS"])
FAMILIES = report("families")["families"].values()
FRAMEWORKS = {kind: family["frameworks"] for family in FAMILIES for kind in family["model_types"]}
UNEVEN = ["sliding", "full", "full", "sliding", "sliding", "full"]
TOKENS = [3, 20, 7, 7, 11, 4, 19, 5]

# By judge, its models. A name with "+" is a variant that zoo.py or `source_of` makes.
JUDGES = {
    "bridge": """deepseek_v2 deepseek_v3 glm4_moe glm_moe_dsa
        ernie4_5_moe gemma2 gemma3 gemma3_text gemma4_text gemma4_text+mixed gemma4_text+shared
        gemma4_text+wide gemma4_text+tied gemma4_text+experts gemma4+audio gemma4+experts
        gpt_oss llama
        minimax_m2 mistral nemotron_h nemotron_h+mtp
        olmoe qwen2 qwen2_5_vl qwen3 qwen3_5 qwen3_5+mtp qwen3_5_moe qwen3_moe
        qwen3_next qwen3_next+mtp qwen3_vl qwen3_vl+deep qwen3_vl_moe""",
    "mappings": "deepseek_v4 deepseek_v4+mtp",
    "transformer_engine": """ernie4_5 gpt_oss mixtral phi3 qwen2_moe qwen3_moe qwen3_next
        smollm3""",
    "local": """ernie4_5 gpt_oss llama mistral mixtral phi3 qwen2 qwen2_moe qwen3 qwen3_moe
        smollm3""",
}
CASES = [f"{name}:{judge}" for judge, names in JUDGES.items() for name in names.split()]
# A default run has one case of each kind of layer.
QUICK = [
    "deepseek_v3:bridge",
    "deepseek_v4+mtp:mappings",
    "gemma3_text:bridge",
    "gemma4+audio:bridge",
    "gemma4_text+experts:bridge",
    "gpt_oss:local",
    "minimax_m2:bridge",
    "nemotron_h:bridge",
    "phi3:local",
    "qwen2_moe:local",
    "qwen3_5_moe:bridge",
    "qwen3_next+mtp:bridge",
    "qwen3_vl:bridge",
    "qwen3_next:transformer_engine",
    "smollm3:transformer_engine",
]
# By judge, the models that also save a distributed optimizer.
WITH_BUCKETS = {
    "bridge": """deepseek_v2 deepseek_v3 ernie4_5_moe gemma2 gemma3 gemma3_text gemma4_text glm4_moe
        gemma4_text+shared gemma4_text+wide gemma4_text+experts qwen3_vl+deep
        gemma4+audio gemma4+experts
        glm_moe_dsa gpt_oss minimax_m2 nemotron_h+mtp olmoe qwen2_5_vl qwen3_5 qwen3_5_moe
        qwen3_next+mtp qwen3_vl qwen3_vl_moe""",
    "mappings": "deepseek_v4 deepseek_v4+mtp",
    "transformer_engine": "ernie4_5 gpt_oss qwen2_moe qwen3_next smollm3",
    "local": "gpt_oss phi3 qwen2_moe",
}
BUCKETS = [f"{name}:{judge}" for judge, names in WITH_BUCKETS.items() for name in names.split()]
FROZEN = {
    "gemma3+frozen:bridge": ["vision_model"],
    "qwen2_5_vl+frozen:bridge": ["vision_projection"],
    "qwen3_5+frozen:bridge": ["vision_model", "vision_projection"],
    "qwen3_vl_moe+frozen:bridge": ["language_model", "vision_model"],  # Bridge's default for it
}


def with_mtp(tensors, config):
    """transformers saves no MTP layer, so this makes one of other layers' tensors."""
    text = config.get("text_config", config)
    if config["model_type"] == "nemotron_h":
        text |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
        layers, projection = (
            {"layers.2.": "layers.0.", "layers.1.": "layers.1."},
            "layers.0.eh_proj",
        )
        norms = "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"
    else:
        text["mtp_num_hidden_layers"] = 1
        layers, projection = {"layers.3.": "layers.0."}, "fc"
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    for name, (dtype, shape, data) in list(tensors.items()):
        for old, new in layers.items():
            if old in name:
                tensors[f"mtp.{new}{name.split(old)[1]}"] = dtype, shape, data[4:] + data[:4]
    values, hidden = tensors["lm_head.weight"][2], text["hidden_size"]
    tensors[f"mtp.{projection}.weight"] = "BF16", [hidden, 2 * hidden], values[: 4 * hidden**2]
    for index, norm in enumerate(norms):
        tensors[f"mtp.{norm}.weight"] = "BF16", [hidden], values[2 * index :][: 2 * hidden]


def with_hyper_mtp(tensors, config):
    """DeepSeek-V4's, of the last layer without its compressor, and of the model's own last mix."""
    config["num_nextn_predict_layers"] = 1
    for name, (dtype, shape, data) in list(tensors.items()):
        new = name.replace("model.layers.3.", "mtp.0.").replace("model.hc_head.hc", "mtp.0.hc_head")
        if new != name and "compressor" not in name and "indexer" not in name:
            tensors[new] = dtype, shape, data[4:] + data[:4]
    values, hidden = tensors["head.weight"][2], config["hidden_size"]
    for index, name in enumerate(["e_proj", "h_proj", "enorm", "hnorm", "norm"]):
        shape = [hidden] * (2 if "proj" in name else 1)
        tensors[f"mtp.0.{name}.weight"] = "BF16", shape, values[2 * index :][: 2 * np.prod(shape)]


def source_of(name, zoo, folder):
    """A model of the zoo in the form of the published ones, which Megatron-Bridge expects."""
    kind, _, variant = name.partition("+")
    made = zoo / (name if name in VARIANTS else kind)
    tensors, config = hub.stored_of(made), hub.config_of(made)
    if "num_nextn_predict_layers" in config:
        config["num_nextn_predict_layers"] = 0
    if kind == "glm_moe_dsa":
        config["indexer_rope_interleave"] = True
    for key, (dtype, shape, data) in tensors.items():
        if dtype == "F32":  # a job may keep it in bf16
            halves = np.frombuffer(data, "<u2")[1::2]
            tensors[key] = dtype, shape, in_fp32(halves.tobytes())
    if variant == "mtp":
        (with_hyper_mtp if kind == "deepseek_v4" else with_mtp)(tensors, config)
    if kind == "deepseek_v4":
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
        config["rope_parameters"]["compress"] |= yarn
    if kind == "gemma3":
        config["vision_config"]["vision_use_head"] = False
        tensors = {key: value for key, value in tensors.items() if "tower.head." not in key}
    if kind == "olmoe":
        config["num_key_value_heads"] *= 2
        for key, (dtype, (rows, *rest), data) in tensors.items():
            if ".k_" in key or ".v_" in key:
                tensors[key] = dtype, [2 * rows, *rest], data + data[2:] + data[:2]
    hub.save(folder, tensors, config, metadata={"format": "pt"})
    return folder


def size_flags(config):
    """What the report leaves to the user: the sizes, and the kind of model that Llama is."""
    heads = config["num_attention_heads"]
    flags = f"""--num-layers {config["num_hidden_layers"]} --hidden-size {config["hidden_size"]}
        --ffn-hidden-size {config["intermediate_size"]} --num-attention-heads {heads}
        --kv-channels {config.get("head_dim") or config["hidden_size"] // heads}
        --group-query-attention --num-query-groups {config["num_key_value_heads"]}
        --vocab-size {config["vocab_size"]} --max-position-embeddings 128 --seq-length 8
        --normalization RMSNorm --position-embedding-type rope --tokenizer-type NullTokenizer
        --micro-batch-size 1 --use-cpu-initialization"""
    if config["model_type"] != "gpt_oss":
        flags += " --swiglu --disable-bias-linear"
    if experts := config.get("num_experts") or config.get("num_local_experts"):
        size = config.get("moe_intermediate_size", config["intermediate_size"])
        flags += f" --num-experts {experts} --moe-ffn-hidden-size {size}"
    return flags.split()


@pytest.fixture(scope="module")
def judged(python, tmp_path_factory, request):
    """The selected cases by name, each with its "failure"."""
    items = [
        item
        for item in request.session.items
        if item.path == request.path
        and "judged" in item.fixturenames
        and not any(mark.args[0] for mark in item.iter_markers("skipif"))
    ]
    names = {item.callspec.params["case"] for item in items}
    trained = {item.callspec.params["case"] for item in items if "buckets" in item.originalname}
    work = tmp_path_factory.mktemp("judged")
    zoo = Path(os.environ.get("RESHARD_ZOO") or work / "zoo")
    models = {name.split(":")[0] for name in names}
    kinds = sorted({model if model in VARIANTS else model.split("+")[0] for model in models})
    python("torch", HERE / "zoo.py", "build", zoo, "--only", *kinds)
    cases = {}
    for name in sorted(names):
        model, judge = name.split(":")
        source, ours, theirs = (work / judge / model / part for part in ("hf", "ours", "theirs"))
        source.parent.mkdir(parents=True)
        source_of(model, zoo, source)
        written = report("convert", source, ours, "--to", "megatron", "--tp", 2)
        cases[name] = {"judge": judge, "source": source, "ours": ours, "theirs": theirs}
        cases[name]["frozen"] = FROZEN.get(name, [])
        if name in trained:
            cases[name] |= {part: ours.with_name(part) for part in ("buckets", "named")}
        if judge in ("local", "transformer_engine"):
            flags = shlex.split(written["resume_with"])
            flags = size_flags(hub.config_of(source)) + flags
            cases[name] |= {"flags": flags, "tokens": TOKENS, "logits": ours.with_name("logits")}
    listed, results = work / "cases.json", work / "results.json"
    listed.write_text(json.dumps(cases, default=str))
    python("torch", HERE / "megatron_families.py", listed, results)
    failures = json.loads(results.read_text())
    return {name: case | {"failure": failures[name]} for name, case in cases.items()}


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in QUICK else slow) for c in CASES])
def test_the_judge_agrees_and_its_own_save_is_read(judged, transformers, tmp_path, case):
    result = judged[case]
    if result["failure"]:
        pytest.fail(result["failure"], pytrace=False)
    if "logits" in result:
        expected = transformers("load", folder=result["source"], tokens=TOKENS)["logits"]
        logits = json.loads(result["logits"].read_text())
        np.testing.assert_allclose(logits, expected, rtol=0, atol=2e-5)
    config = result["source"] / "config.json"
    back = convert(result["theirs"], tmp_path / "back", "--to", "hf", "--config", config)
    assert widened(hub.stored_of(back)) == widened(hub.stored_of(result["source"]))


@slow
@pytest.mark.parametrize("case", [*BUCKETS, *FROZEN])
def test_default_buckets_hold_what_megatron_saves_by_name(judged, case):
    result = judged[case]
    if result["failure"]:
        pytest.fail(result["failure"], pytrace=False)
    diff = "diff", result["buckets"], result["named"], "--config", result["source"] / "config.json"
    weights = report(*diff, "--weights-only")["compared"]
    slots = report(*diff)["compared"]  # four for each parameter that is trained
    assert weights < slots < 4 * weights if case in FROZEN else slots > 2 * weights


@pytest.mark.parametrize(
    ("case", "changes", "argument"),
    [
        ("qwen3_next:transformer_engine", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("smollm3:transformer_engine", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_freq"),
        ("gpt_oss:local", {"swiglu_limit": 5.0}, "activation_func_clamp_value"),
    ],
)
def test_a_config_that_contradicts_the_job_is_refused(judged, tmp_path, case, changes, argument):
    config = tmp_path / "config.json"
    config.write_text(json.dumps(hub.config_of(judged[case]["source"]) | changes))
    flags = "--to", "hf", "--config", config
    assert f"needs {argument} to be" in refusal(judged[case]["theirs"], tmp_path / "out", *flags)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_kv_shared_layers": 1}, "has no hidden_size_per_layer_input or num_kv_shared_layers"),
        ({"layer_types": [f"{k}_attention" for k in UNEVEN]}, "period, which layer 2 breaks"),
    ],
)
def test_a_gemma4_with_experts_that_bridge_cannot_build_is_refused(tmp_path, changes, reason):
    config = tmp_path / "config.json"
    sizes = {"head_dim": 4, "global_head_dim": 8, "hidden_size_per_layer_input": 0}
    sizes |= {"enable_moe_block": True, "num_experts": 2, "moe_intermediate_size": 4}
    sizes |= {"num_hidden_layers": 6}
    config.write_text(json.dumps(hub.DENSE | {"model_type": "gemma4_text"} | sizes | changes))
    assert reason in reshard("synth", config, tmp_path / "out", "--to", "megatron", status=2).stderr


def judges_of(kind):
    return [judge for judge, names in JUDGES.items() if kind in names.split()]


def test_every_dialect_has_a_judge():
    written = {kind for kind in ZOO if "megatron" in FRAMEWORKS[kind]}
    assert written == {kind for kind in ZOO if judges_of(kind)}


def test_the_table_is_current():
    """It has the cases that the first test requires to pass. The failure prints the right one."""
    titles = {"bridge": "Bridge", "transformer_engine": "TE"}
    alike = {}
    for kind in ZOO:
        judges = ", ".join(titles.get(judge, judge) for judge in judges_of(kind))
        alike.setdefault(("paddle" not in FRAMEWORKS[kind], not judges, judges), []).append(kind)
    rows = ["| Paddle | Megatron, by its judges | `model_type` |", "|---|---|---|"]
    for (lacks_paddle, _, judges), kinds in sorted(alike.items()):
        names = ", ".join(f"`{kind}`" for kind in kinds)
        rows.append(f"| {'no' if lacks_paddle else 'yes'} | {judges or 'no'} | {names} |")
    if [line for line in TABLE.read_text().splitlines() if line.startswith("|")] != rows:
        pytest.fail("\n".join(["docs/models.md must have:", *rows]), pytrace=False)


def widened(tensors):
    """As fp32 or int64, since a job keeps some tensors in another type than the source."""
    wider = {
        "BF16": in_fp32,
        "I32": lambda data: np.frombuffer(data, "<i4").astype("<i8").tobytes(),
    }
    return {
        name: (list(shape), wider.get(dtype, bytes)(data))
        for name, (dtype, shape, data) in tensors.items()
    }


def in_fp32(bf16):
    wide = bytearray(2 * len(bf16))
    wide[2::4], wide[3::4] = bf16[0::2], bf16[1::2]
    return bytes(wide)


@pytest.mark.parametrize("case", ["nemotron_h:bridge", "qwen3_5_moe:bridge"])
def test_a_training_state_is_written_for_bridge_and_resharded(judged, tmp_path, case):
    config, first = judged[case]["source"] / "config.json", tmp_path / "first"
    written = report("synth", config, first, "--to", "megatron", "--tp", 2, "--ep", 2)
    assert written["resume_with"].startswith("checkpoint.load=")
    second = convert(first, tmp_path / "second", "--tp", 1, "--pp", 2, "--verify")
    [settings] = second.glob("iter_*/run_config.yaml")
    assert "save_optim: true" in settings.read_text()
    assert "pipeline_model_parallel_size: 2" in settings.read_text()
