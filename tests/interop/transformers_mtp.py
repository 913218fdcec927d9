"""Judges the rules for MTP layers by transformers' own MtpModel.

    transformers_mtp.py PROGRAM ZOO WORK MODEL...

transformers loads such layers but saves none. So reshard makes up each model whole, and passes it
through TP, PP and EP. The model and its MTP layer must then load with no tensor missing, left over
or in another shape.
"""

import json
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText
from transformers.modeling_layers import MtpModel


def judge(program, source, work):
    config = json.loads((source / "config.json").read_text())
    config["text_config"] |= {"num_mtp_layers": 1, "mtp_layer_types": ["indexed_attention"]}
    work.mkdir()
    (work / "config.json").write_text(json.dumps(config))
    experts = 2 if config["text_config"].get("num_experts") else 1
    degrees = "--to", "native", "--tp", "2", "--pp", "2", "--ep", str(experts)
    subprocess.run([program, "synth", work / "config.json", work / "cut", *degrees], check=True)
    subprocess.run([program, "convert", work / "cut", work / "hf", "--to", "hf"], check=True)
    model, report = AutoModelForImageTextToText.from_pretrained(
        work / "hf", output_loading_info=True
    )
    assert not any(report.values()), report
    loaded = MtpModel.from_pretrained(model).layers.state_dict()
    stored = load_file(work / "hf" / "model.safetensors")
    ours = [tensor for name, tensor in stored.items() if name.startswith("mtp.")]
    assert sum(t.numel() for t in ours) == sum(t.numel() for t in loaded.values()) > 0


if __name__ == "__main__":
    for name in sys.argv[4:]:
        judge(sys.argv[1], Path(sys.argv[2], name), Path(sys.argv[3], name))
