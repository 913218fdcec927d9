"""Tunes tiny models in another class or vocabulary than their base's files have, and compares
reshard's merged models with PEFT's.

python peft_bases.py RESHARD FOLDER [CASE...]

Prints a line of JSON for each case, with the ways in which the result is wrong.
"""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
SIZES |= {"intermediate_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
TIED = TEXT | {"tie_word_embeddings": True}
VISION = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
LLAVA = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION}
MISTRAL3 = {"text_config": TEXT, "vision_config": VISION | {"head_dim": 4}}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN2_VL = {"text_config": TEXT | {"rope_parameters": ROPE}}
QWEN2_VL |= {"vision_config": {"depth": 1, "embed_dim": 8, "hidden_size": 16, "num_heads": 2}}
GPT2 = SIZES | {"n_inner": 24}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 50, "d_model": 16, "max_position_embeddings": 20}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
MARIAN = BART | {"pad_token_id": 0, "decoder_start_token_id": 0}
MODERN = SIZES | {"cls_token_id": 1, "sep_token_id": 2}
LABELS, TOKENS, ANSWERS = "SequenceClassification", "TokenClassification", "QuestionAnswering"
IMAGES = "ImageClassification"
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "image_size": 28, "window_size": 2}
STAGES = {"hidden_sizes": [8, 12], "depths": [1, 1], "num_stages": 2, "embedding_size": 8}
TASKS = {LABELS: "SEQ_CLS", TOKENS: "TOKEN_CLS", ANSWERS: "QUESTION_ANS"}
ADAPTERS = "adapter_model.safetensors"
BOTH = ["embed_tokens", "lm_head"]


@dataclass
class Case:
    model_type: str
    sizes: dict
    lora: dict = field(default_factory=dict)
    base: str = "CausalLM"  # the end of an auto class's name, as is the next
    job: str | None = None
    words: int | None = None
    is_tied: bool | None = None  # the result, where that matters
    saves_embeddings: bool | str = "auto"
    refusal: str | None = None  # the cause that it must name


def adapting(*modules):
    return {"target_modules": list(modules)}


def saving(*modules, **settings):
    return {"modules_to_save": list(modules)} | settings


def training(**tokens):
    return {"trainable_token_indices": tokens}


UNTYPED, QUERY = {"task_type": None}, adapting("query")
LOOKING = saving("classifier")
ADDED = training(embed_tokens=[51, 4, 50])
CASES = {
    "grown": Case("llama", TEXT, words=57),
    "grown, tied": Case("qwen3", TIED, words=57, is_tied=True),
    "grown, adapted": Case("llama", TEXT, adapting("q_proj", *BOTH), words=57),
    "grown, tied, adapted": Case("llama", TIED, adapting("q_proj", "embed_tokens"), words=57),
    "grown, trained apart": Case("llama", TIED, saving(*BOTH), words=57, is_tied=False),
    "grown, one trained": Case("llama", TIED, saving("embed_tokens"), words=57, is_tied=False),
    "grown, trained as one": Case(
        "llama", TIED, saving(*BOTH, ensure_weight_tying=True), words=57, is_tied=True
    ),
    "grown, fused": Case("phi3", TEXT, saving(*BOTH), words=57),
    "grown, without rules": Case("bloom", SIZES, words=57, is_tied=True),
    "grown, multimodal": Case("llava", LLAVA, saving(*BOTH), "ImageTextToText", words=57),
    "shrunk": Case("qwen2", TEXT, saving(*BOTH), words=41),
    "tokens": Case("llama", TEXT, {"trainable_token_indices": [7, 3, 4, 49]}),
    "tokens, grown": Case(
        "llama", TIED, {"trainable_token_indices": [50, 51, 0]}, words=52, is_tied=True
    ),
    "tokens of both": Case(
        "llama", TEXT, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [5, 9]}}
    ),
    "tokens, tied by name": Case("llama", TIED, {"trainable_token_indices": {"embed_tokens": [3]}}),
    "llava": Case("llava", LLAVA, base="ImageTextToText"),
    "mistral3": Case("mistral3", MISTRAL3, base="ImageTextToText"),
    "mistral3's head": Case("mistral3", MISTRAL3, saving("lm_head"), "ImageTextToText"),
    "qwen2_vl": Case("qwen2_vl", QWEN2_VL, base="ImageTextToText"),
    "gpt2's head": Case("gpt2", GPT2, adapting("c_attn", "c_proj", "lm_head")),
    "gpt2's embedding": Case("gpt2", GPT2, adapting("c_attn", "wte") | saving("c_proj")),
    "gpt_neox's head": Case("gpt_neox", SIZES, adapting("query_key_value", "lm_head")),
    "bloom's embedding": Case("bloom", SIZES, adapting("dense", "word_embeddings")),
    "t5's head": Case("t5", T5, adapting("q") | saving("lm_head"), "Seq2SeqLM"),
    "bart's head": Case("bart", BART, adapting("q_proj", "lm_head"), "Seq2SeqLM"),
    "qwen3's body": Case("qwen3", TEXT, job=""),
    "phi3's body": Case("phi3", TEXT, job=""),
    "gpt2's body": Case("gpt2", GPT2, job=""),
    "bert's body": Case("bert", SIZES, QUERY, "PreTraining", ""),
    "gpt2 classifier": Case("gpt2", GPT2, job=LABELS),
    "gpt2 classifier, untied": Case("gpt2", GPT2 | {"tie_word_embeddings": False}, job=LABELS),
    "bert tagger": Case("bert", SIZES, QUERY, "PreTraining", TOKENS),
    "gpt2 tagger": Case("gpt2", GPT2, adapting("c_attn"), job=TOKENS),
    "gpt_neox classifier": Case("gpt_neox", SIZES, job=LABELS),
    "phi3 classifier, grown": Case("phi3", TEXT, job=LABELS, words=51),
    "bloom classifier": Case("bloom", SIZES, job=LABELS),
    "bert classifier": Case("bert", SIZES, QUERY, "PreTraining", LABELS),
    "bert reader": Case("bert", SIZES, QUERY, "MaskedLM", ANSWERS),
    "roberta classifier": Case("roberta", SIZES, QUERY, "MaskedLM", LABELS),
    "distilbert classifier": Case(
        "distilbert", SIZES | {"hidden_dim": 24}, adapting("q_lin"), "MaskedLM", LABELS
    ),
    "other labels": Case("llama", TEXT, base=LABELS, job=LABELS),
    "a tagger of a classifier": Case("llama", TEXT, adapting("q_proj"), LABELS, TOKENS),
    "reward model": Case("llama", TIED, adapting("q_proj") | saving("score") | UNTYPED, job=LABELS),
    "gpt2 reward model": Case("gpt2", GPT2, saving("score") | UNTYPED, job=LABELS),
    "bloom reward model": Case("bloom", SIZES, saving("score") | UNTYPED, job=LABELS),
    "untyped tagger": Case("qwen3", TEXT, saving("score") | UNTYPED, job=TOKENS),
    "untyped labels": Case("llama", TEXT, saving("score") | UNTYPED, LABELS, LABELS),
    "untyped bert": Case("bert", SIZES, QUERY | saving("classifier") | UNTYPED, "", LABELS),
    "bare bert classifier": Case("bert", SIZES, QUERY, "", LABELS),
    "bare bert tagger, grown": Case("bert", SIZES, QUERY, "", TOKENS, words=53),
    "bare roberta classifier": Case("roberta", SIZES, QUERY, "", LABELS),
    "bare distilbert classifier": Case("distilbert", SIZES, adapting("q_lin"), "", LABELS),
    "bare llama classifier": Case("llama", TEXT, base="", job=LABELS),
    "bare gpt2 classifier": Case("gpt2", GPT2, base="", job=LABELS),
    "bare bloom classifier": Case("bloom", SIZES, base="", job=LABELS),
    "gemma3 classifier": Case("gemma3_text", TEXT, job=LABELS),
    "vit, other labels": Case("vit", VISION, LOOKING | {"bias": "all"}, IMAGES, IMAGES),
    "vit": Case("vit", VISION, LOOKING, IMAGES),
    **{
        f"bare {name}": Case(name, sizes, LOOKING | lora, "", IMAGES)
        for name, sizes, lora in [
            *[(name, VISION, adapting("q_proj", "v_proj")) for name in ("vit", "deit", "beit")],
            ("dinov2", VISION, {}),
            ("swin", SWIN, {}),
            ("convnext", STAGES, {}),
            ("resnet", STAGES, adapting("convolution")),
        ]
    },
    "bart, grown": Case("bart", BART, adapting("q_proj"), "Seq2SeqLM", words=57),
    "bart, shrunk": Case("bart", BART, adapting("q_proj"), "Seq2SeqLM", words=43),
    "marian, grown": Case("marian", MARIAN, adapting("q_proj"), "Seq2SeqLM", words=57),
    "bert, grown, trained apart": Case(
        "bert", SIZES, QUERY | saving("word_embeddings", "decoder"), "MaskedLM", words=57
    ),
    "bert's head": Case("bert", SIZES, QUERY | saving("decoder"), "MaskedLM", is_tied=False),
    "albert, grown": Case("albert", SIZES, QUERY, "MaskedLM", words=57),
    "electra, grown": Case("electra", SIZES, QUERY, "MaskedLM", words=57),
    "t5, grown": Case("t5", T5, adapting("q"), "Seq2SeqLM", words=57),
    "bert, grown": Case("bert", SIZES, QUERY, "MaskedLM", words=57, is_tied=True),
    "roberta, grown": Case("roberta", SIZES, QUERY, "MaskedLM", words=57),
    "distilbert, grown": Case("distilbert", SIZES, adapting("q_lin"), "MaskedLM", words=57),
    "modernbert, grown": Case("modernbert", MODERN, adapting("Wqkv"), "MaskedLM", words=57),
    "mistral reader": Case("mistral", TEXT, adapting("q_proj"), job=ANSWERS),
    "gpt2 reader": Case("gpt2", GPT2, adapting("c_attn"), job=ANSWERS),
    "bloom reader": Case("bloom", SIZES, adapting("dense"), job=ANSWERS),
    "llama reader": Case("llama", TEXT, adapting("q_proj"), job=ANSWERS, refusal="random ones"),
    "bare llama classifier, grown": Case("llama", TIED, base="", job=LABELS, words=53),
    "bare llama reader, grown": Case("llama", TIED, adapting("q_proj"), "", ANSWERS, words=53),
    "bare llama reader": Case("llama", TEXT, adapting("q_proj"), "", ANSWERS),
    "tokens of both, tied": Case(
        "llama", TIED, training(embed_tokens=[3, 5], lm_head=[3, 5]), is_tied=True
    ),
    "other tokens of both, tied": Case(
        "llama", TIED, training(embed_tokens=[3], lm_head=[5, 9]), is_tied=False
    ),
    "tokens of a tied head": Case("llama", TIED, training(lm_head=[5, 9]), is_tied=False),
    "tokens of both, tied, grown": Case(
        "llama", TIED, training(embed_tokens=[50], lm_head=[50]), words=52
    ),
    "bloom's other tokens": Case("bloom", SIZES, training(word_embeddings=[3], lm_head=[5])),
    "bert's tokens, grown": Case(
        "bert", SIZES, QUERY | {"trainable_token_indices": [3, 50]}, "MaskedLM", words=52
    ),
    "added tokens alone": Case("llama", TIED, ADDED, words=52, saves_embeddings=False),
    "added tokens of both alone": Case(
        "llama",
        TEXT,
        training(embed_tokens=[50, 51], lm_head=[51, 50, 3]),
        words=52,
        saves_embeddings=False,
    ),
    "added tokens without the head's": Case(
        "llama", TEXT, ADDED, words=52, saves_embeddings=False, refusal="not saved 'lm_head.weight'"
    ),
}

GROWN = (
    "grown",
    "grown, tied",
    "grown, tied, adapted",
    "grown, trained as one",
    "grown, one trained",
)
STATES = {x: CASES[x] for x in (*GROWN, "tokens, grown")}
STATES |= {
    "other tokens of both, tied": CASES["other tokens of both, tied"],
    "trained as one": Case("llama", TIED, saving("embed_tokens", ensure_weight_tying=True)),
    "grown, head trained": Case("llama", TIED, saving("lm_head"), words=57),
    "grown, without rules": Case("bloom", SIZES, saving("word_embeddings"), words=57),
    # Here PEFT leaves the head without a copy, in spite of the setting.
    "grown, tied in vain": Case("gpt2", GPT2, saving("wte", ensure_weight_tying=True), words=57),
    "classifier, grown": Case("llama", TIED, saving("embed_tokens"), job=LABELS, words=57),
}


def auto_class(ending):
    return getattr(transformers, f"AutoModelFor{ending}" if ending else "AutoModel")


def tune(case, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(case.model_type, **json.loads(json.dumps(case.sizes)))
    base = auto_class(case.base).from_config(config)
    for name, tensor in base.state_dict().items():
        if name.endswith("bias"):
            torch.nn.init.normal_(tensor, std=0.1)
    base.save_pretrained(folder / "base")
    labels = {"num_labels": 3} if case.job in (LABELS, TOKENS, IMAGES) else {}
    model = auto_class(case.base if case.job is None else case.job).from_pretrained(
        folder / "base", ignore_mismatched_sizes=True, **labels
    )
    if case.words:
        model.resize_token_embeddings(case.words, mean_resizing=False)
    settings = {"r": 2, "target_modules": "all-linear", "task_type": TASKS.get(case.job)}
    model = get_peft_model(model, LoraConfig(**settings | case.lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder / "job", save_embedding_layers=case.saves_embeddings)
    return model.eval()


def faults_of(case, folder):
    job = tune(case, folder)
    words = ["convert", folder / "job", folder / "out", "--to", "hf", "--base", folder / "base"]
    run = subprocess.run([program, *words, "--verify"], capture_output=True, text=True, check=False)
    if run.returncode or case.refusal:
        return [] if run.returncode and (case.refusal or "\0") in run.stderr else [run.stderr]
    config = json.loads((folder / "out/config.json").read_text())
    ours, facts = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder / "out", output_loading_info=True
    )
    faults = [f"{kind}: {names}" for kind, names in facts.items() if names]
    ours = ours.base_model if case.job == "" else ours
    if type(ours) is not type(job.get_base_model()):
        faults.append(f"a {type(ours).__name__}")
    if case.is_tied not in (None, config.get("tie_word_embeddings")):
        faults.append("the tie")

    inputs = {"input_ids": torch.tensor([[3, 4, 7, 5, 9, 40]])}
    if IMAGES in (case.base, case.job):
        inputs = {"pixel_values": torch.randn(1, 3, 28, 28)}
    if config.get("is_encoder_decoder"):
        inputs["decoder_input_ids"] = inputs["input_ids"]
    if not torch.allclose(ours(**inputs)[0], job(**inputs)[0], atol=1e-5):
        faults.append("the outputs")
    # merge_and_unload adds an adapter of a tied layer to both, which the job's model did not do.
    is_tied = job.get_base_model().config.to_dict().get("tie_word_embeddings")
    wanted, got = job.merge_and_unload().state_dict(), ours.state_dict()
    changed = {*case.lora.get("target_modules", []), *case.lora.get("trainable_token_indices", [])}
    unsure = is_tied and {"lm_head", "embed_tokens", "wte", "word_embeddings"} & changed
    if "cls.predictions.bias" in wanted:  # which an untied head no longer uses
        wanted["cls.predictions.bias"] = wanted["cls.predictions.decoder.bias"]
    for name, exact in wanted.items():
        is_vocabulary = exact.shape[:1] == (case.words or SIZES["vocab_size"],)
        if not (unsure and is_vocabulary) and not torch.allclose(got[name], exact, 1e-6, 1e-7):
            faults.append(name)
    return faults


def faults_of_state(case, folder):
    """The job's whole state, which has the base, and the names of a live model."""
    job, tokens = tune(case, folder), torch.tensor([[3, 4, 7, 5, 9, 40]])
    torch.save(job.state_dict(), folder / "state.pt")
    dcp.save(job.state_dict(), checkpoint_id=folder / "dcp")
    job.config.save_pretrained(folder / "config")
    auto, faults = auto_class(case.job or case.base), []
    targets = {"based": ["--to", "hf", "--base", folder / "base"]}
    targets |= {} if case.job else {"merged": ["--to", "hf"]}
    targets |= {} if case.job else {"adapters": ["--to", "peft"]}
    for source, (target, flags) in product(["state.pt", "dcp"], targets.items()):
        out = folder / f"{target} from {source}"
        command = [program, "convert", folder / source, out, *flags, "--verify"]
        command += ["--config", folder / "config/config.json"]
        command += ["--adapter-config", folder / "job/adapter_config.json"]
        if subprocess.run(command, check=False, stdout=sys.stderr).returncode:
            faults.append(f"no {out.name}")
            continue
        if target == "adapters":
            base = auto.from_pretrained(folder / "base")
            base.resize_token_embeddings(case.words or None, mean_resizing=False)
            ours = PeftModel.from_pretrained(base, out)
            got, wanted = (load_file(x / ADAPTERS) for x in (out, folder / "job"))
            if case.words:  # PEFT then saves a trained copy twice, and may leave out a tied head
                wanted = {x: wanted[x] for x in wanted if ".modules_to_save." not in x}
                got = {x: got[x] for x in got if x in wanted or "lm_head" not in x}
            if got.keys() != wanted.keys() or not all(got[x].equal(wanted[x]) for x in got):
                faults.append(f"the tensors of {out.name}")
        else:
            ours = auto.from_pretrained(out)
        if not ours(tokens)[0].allclose(job(tokens)[0], atol=1e-5):
            faults.append(f"the outputs of {out.name}")
    return faults


def faults_of_files(folder):
    """A folder with a model of transformers 4 and adapters, and a job with tokens of its own."""
    job, base = tune(Case("llama", TEXT), folder), folder / "base"
    words = Tokenizer(WordLevel({"<unk>": 0, "<old>": 1, "<new>": 2}, "<unk>"))
    for side, token in [("base", "<old>"), ("job", "<new>")]:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=token)
        tokenizer.save_pretrained(folder / side)
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<old>"}))
    job.save_pretrained(base)
    faults, tokens = [], torch.tensor([[3, 4, 7]])
    for side, flags, token in [("base", [], "<old>"), ("job", ["--base", base], "<new>")]:
        out = folder / f"from {side}"
        command = [program, "convert", folder / side, out, "--to", "hf", *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        ours = transformers.LlamaForCausalLM.from_pretrained(out)
        if list(out.glob("adapter*")) or not ours(tokens)[0].allclose(job(tokens)[0], atol=1e-5):
            faults.append(f"the model {out.name}")
        if transformers.AutoTokenizer.from_pretrained(out).eos_token != token:
            faults.append(f"the tokenizer {out.name}")
    # The job saves its tokenizer over the base's, with a token that has no row.
    words = Tokenizer(WordLevel({f"<{n}>": n for n in range(SIZES["vocab_size"])}, "<0>"))
    (base / "special_tokens_map.json").unlink()
    for role, is_refused in [("pad_token", True), ("image_token", False)]:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **{role: "<new>"})
        tokenizer.save_pretrained(base)
        command = [program, "convert", base, folder / role, "--to", "hf"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if (run.returncode > 0, "overwritten" in run.stderr) != (is_refused, is_refused):
            faults.append(f"a new {role}: {run.stderr}")
    return faults


program, root = sys.argv[1], Path(sys.argv[2])
torch.set_grad_enabled(False)
for title in sys.argv[3:] or CASES:
    print(json.dumps({"case": title, "faults": faults_of(CASES[title], root / title)}), flush=True)
for title, state in STATES.items():
    found = faults_of_state(state, root / f"state of {title}")
    print(json.dumps({"case": f"state of {title}", "faults": found}))
print(json.dumps({"case": "files", "faults": faults_of_files(root / "files")}))
