"""tokenizing.py FOLDER TEXT: prints whether reshard.tokens gives the library's tokens for the whole
text, with each of three tokenizers that are trained on it, and leaves those in FOLDER."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import reshard.tokens


def trained(kind, text):
    tokenizer = Tokenizer(models.BPE())
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "words":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    else:  # as Llama 2's: the whole text is one word, and gets a prefix
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["<s>", "</s>"], show_progress=False, max_token_length=17
    )
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return tokenizer


def main(folder, path):
    reshard.tokens._READ_CHARACTERS, reshard.tokens._OVERLAP = 333, 50
    text, results = path.read_text(), {}
    for kind, size, dtype in [("bytes", 500, "<u2"), ("words", 70000, "<u4"), ("one", 500, "<u2")]:
        model = folder / kind
        model.mkdir()
        tokenizer = trained(kind, text)
        expected = tokenizer.encode(text).ids
        tokenizer.enable_truncation(20)
        tokenizer.save(str(model / "tokenizer.json"))
        (model / "config.json").write_text(json.dumps({"vocab_size": size}))
        count = reshard.tokens.write(model, [path, path], model / "twice.bin")
        found = np.fromfile(model / "twice.bin", dtype).tolist()
        results[kind] = found == 2 * expected and count == len(found)
    documents = ["Apache License", text, "naïve\r\n"]
    lines = folder / "documents.jsonl"
    lines.write_text("".join(json.dumps({"id": 1, "text": each}) + "\n\n" for each in documents))
    save = shutil.copytree(model, folder / "run/checkpoint-3")
    (save / "config.json").unlink()
    save_file({"weight": np.ones(2, "f4")}, save / "model.safetensors")
    reshard.tokens.write(save.parent, lines, folder / "documents.bin")
    tokenizer.no_truncation()
    expected = [token for each in documents for token in tokenizer.encode(each).ids]
    results["lines"] = np.fromfile(folder / "documents.bin", "<u2").tolist() == expected
    print(json.dumps(results))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
