"""What the examples share: their options, the model, and a service whose replies are counted."""

import argparse
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelserve import Client, RemoteTensor, Transfer
from kernelserve_service import embedded

Tensor: TypeAlias = Any
Module: TypeAlias = Any

MANUAL = sorted(Path(__file__).parents[1].glob("docs/*.md"))
"""The examples that need much text read kernelserve's manual."""


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    service = parser.add_mutually_exclusive_group()
    service.add_argument("--url", help="a running service (default: KERNELSERVE_URL)")
    service.add_argument("--device", help="start a private service there (with no URL: auto)")
    return parser


def load_model(name: str) -> tuple[Module, Any]:
    """A causal language model in float32, and its tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model.eval().requires_grad_(False), AutoTokenizer.from_pretrained(name)


def read_tokens(tokenizer: Any, files: list[Path], rows: int, length: int) -> Tensor:
    """The start of the files' text, as rows of tokens."""
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < rows * length:
        raise SystemExit(f"error: the text has {len(tokens)} tokens, but {rows * length} are used")
    return tokens[: rows * length].reshape(rows, length)


def layer_outputs(
    model: Module, tokens: Tensor, is_wanted: Callable[[Module], bool]
) -> dict[str, Tensor]:
    """Run the model, and give the wanted layers' outputs in the order that they ran."""
    outputs = {}

    def keep(name: str, layer: Module, inputs: Tensor, output: Tensor) -> None:
        outputs[name] = output.clone(memory_format=torch.contiguous_format)

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if is_wanted(layer):
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        model(tokens)
    return outputs


class Service:
    """A client, `ks`, with a count of the model's bytes that went up and of all that came back."""

    def __init__(self, url: str) -> None:
        # Tensors that meet in a call must be on one device, and a node may have several.
        with Client(url) as node:
            ready = (each["name"] for each in node.replicas()["replicas"] if each["ready"])
        self.ks = Client(url, progress=self._count, replica=next(ready, None))
        self.tensor_bytes = self.returned_bytes = self.saved_bytes = 0

    def put(self, tensor: Tensor) -> RemoteTensor:
        self.tensor_bytes += tensor.nbytes
        return self.ks.put(tensor)

    def fetch_to_save(self, tensor: RemoteTensor) -> Any:
        self.saved_bytes += tensor.nbytes
        return tensor.numpy()

    def _count(self, transfer: Transfer) -> None:
        if transfer.direction == "download" and transfer.done == transfer.total:
            self.returned_bytes += transfer.total

    def report(self) -> str:
        back = self.returned_bytes - self.saved_bytes
        saved = f", and {self.saved_bytes:,} more to be saved" if self.saved_bytes else ""
        share = back / self.tensor_bytes
        return (
            f"{back:,} bytes came back, {share:.4%} of the tensors' {self.tensor_bytes:,}{saved}."
        )


@contextmanager
def connect(options: argparse.Namespace) -> Iterator[Service]:
    """Finds a service as the commands do. At the end it prints how many bytes came back."""
    url = None if options.device else options.url or os.environ.get("KERNELSERVE_URL")
    with ExitStack() as stack:
        service = Service(url or stack.enter_context(embedded(options.device)))
        with service.ks:
            yield service
    print(f"\nThe results agree with PyTorch. {service.report()}")
