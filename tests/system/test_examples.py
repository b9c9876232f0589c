"""The examples, on a small GPT-2 with random weights. Each checks itself against PyTorch."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelserve import Batch
from kernelserve_cli import build_app
from tests.servers import needs_landlock
from tests.system.cluster.balancer import HAPROXY

EXAMPLES = Path(__file__).parents[2] / "examples"


def save_small_model(folder):
    reason = "the examples need the `examples` extra"
    torch, transformers = (pytest.importorskip(m, reason=reason) for m in ("torch", "transformers"))
    from tokenizers.pre_tokenizers import ByteLevel

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"vocab_size": 257, "n_positions": 128, "n_embd": 64, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=256, eos_token_id=256, initializer_range=0.2
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.ln_f.weight.data[7] = 5  # a channel with outliers
    model.save_pretrained(folder)


def test_the_three_jobs(start_server, tmp_path, monkeypatch, capsys):
    """One test, so that only one worker pays for importing transformers."""
    url = start_server(device="cpu,cpu" if HAPROXY else "cpu").url
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    save_small_model("model")

    def run(example, *options):
        monkeypatch.setattr(sys, "argv", [example, "--model=model", f"--url={url}", *options])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        printed = capsys.readouterr().out
        assert 0 < float(re.search(r"bytes came back, ([\d.]+)%", printed)[1]) < 1
        return printed

    def command(line):
        return CliRunner().invoke(build_app(), f"{line} --url {url}").stdout

    assert "  It rained.\n" in run("score.py")

    assert re.search(r"ln_f +7 .* [1-9]\d*\n", run("calibrate.py", "--save=weights"))
    assert "int8 [192, 64]" in command("show weights/int8.safetensors")
    assert "float8_e4m3fn [192, 64]" in command("show weights/float8_e4m3fn.safetensors")

    printed = run("diverge.py", "--save=runs")
    first, culprit = re.search(r"part at (\S+)\. .* that of (\S+)\.\n", printed).groups()
    assert first == culprit
    report = json.loads(command("diff runs/after.safetensors runs/before.safetensors --json"))
    assert {row["name"]: row["mismatches"] for row in report["tensors"]}[culprit] > 0

    # The examples' own checks can fail.
    logsumexp = Batch.logsumexp
    monkeypatch.setattr(Batch, "logsumexp", lambda *a, **k: logsumexp(*a, **k) + 1e-3)
    with pytest.raises(AssertionError, match="not close"):
        run("score.py")


@needs_landlock
def test_the_three_softmaxes(cpu_url, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["softmax.py", "--rows=7", f"--url={cpu_url}"])
    runpy.run_path(str(EXAMPLES / "softmax.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == ["plain", "coalesced", "in_registers"]
    assert all(0 < float(row[2]) < 1e-6 for row in rows)
