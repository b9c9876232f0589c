"""Measure each channel of a model's activations over many batches, then quantize its weights."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import save_file
from transformers.pytorch_utils import Conv1D

from common import (
    MANUAL,
    Module,
    Service,
    Tensor,
    connect,
    layer_outputs,
    load_model,
    parser_for,
    read_tokens,
)
from kernelserve import Client, Description, Expression, RemoteTensor, lazy

BATCHES, ROWS, LENGTH = 4, 24, 128
OUTLIER = 6
PERCENTILES = (0.99, 0.999)
QMAX = {"int8": 127, "float8_e4m3fn": 448}


def calibrate(service: Service, model: Module, tokens: Tensor) -> None:
    ks = service.ks
    print(f"The widest channel of each layer, over {tokens.numel():,} tokens:\n")
    headings = ("channel", "min", "max", "std", *(f"{q:.1%}" for q in PERCENTILES), "outliers")
    print(f"{'layer':32}", *(f"{heading:>8}" for heading in headings))
    for name, activations in record(model, tokens).items():
        batches = [service.put(batch) for batch in activations]
        # Descriptions merge, so they would do with one batch at a time.
        found = reduce(Description.merge, (ks.describe(x, axes=0) for x in batches))
        # An exact percentile needs every value at once.
        with joined(ks, batches) as x:
            outliers = ks.reduce(abs(x) > OUTLIER, "add", axes=0)
            percentiles = ks.quantile(abs(x), PERCENTILES, axes=0)

        at = (found.max - found.min).argmax()
        figures = (found.min[at], found.max[at], found.std[at], *percentiles[:, at])
        print(f"{name:32} {at:8}", *(f"{figure:8.2f}" for figure in figures), f"{outliers[at]:8}")
        check_channels(torch.cat(activations).double(), found, outliers, percentiles)


def record(model: Module, tokens: Tensor) -> dict[str, list[Tensor]]:
    """Each norm's output for each batch, with a row for each token and a column for each channel.

    These are the linear layers' inputs, whose outliers make quantizing hard.
    """
    outputs = defaultdict(list)
    for batch in tokens.split(ROWS):
        for name, output in layer_outputs(model, batch, is_norm).items():
            outputs[name].append(output.flatten(0, -2))
    return outputs


def is_norm(layer: Module) -> bool:
    return type(layer).__name__.endswith("Norm")


def joined(ks: Client, parts: list[RemoteTensor]) -> RemoteTensor:
    """The rows of all the parts, which are freed. Two padded views add up to their join."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    with joined(ks, parts[:half]) as a, joined(ks, parts[half:]) as b:
        above, below = a.pad([(0, len(b)), (0, 0)]), b.pad([(len(a), 0), (0, 0)])
        return ks.map(above + below, keep=True)


def linear_weights(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Each with a row for each output channel. GPT-2's `Conv1D` stores its transpose."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            yield name, layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def quantize(service: Service, model: Module, folder: Path | None) -> None:
    ks = service.ks
    saved: dict[str, dict[str, Any]] = {dtype: {} for dtype in QMAX}
    print("\nThe relative error of each weight, with a scale for each output channel:\n")
    print(f"{'layer':32}", *(f"{dtype:>14}" for dtype in QMAX))
    for name, weight in linear_weights(model):
        errors = []
        with service.put(weight) as x:
            for dtype, tensors in saved.items():
                y, scale = ks.quantize(x, dtype, axes=1, keep=True)
                with y, scale:
                    restored = lazy(y) * scale[:, None]
                    errors.append(ks.compare(restored, x).rel_l2_error)
                    check_weight(ks, restored, weight, dtype)
                    if folder:
                        tensors[f"{name}.weight"] = service.fetch_to_save(y)
                        tensors[f"{name}.weight_scale"] = service.fetch_to_save(scale)
        print(f"{name:32}", *(f"{error:14.2%}" for error in errors))
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for dtype, tensors in saved.items():
            save_file(tensors, folder / f"{dtype}.safetensors")


def check_channels(x: Tensor, found: Description, outliers: Any, percentiles: Any) -> None:
    for ours, theirs in (
        (found.min, x.amin(0)),
        (found.max, x.amax(0)),
        (found.mean, x.mean(0)),
        (found.std, x.std(0, correction=0)),
        (outliers, (x.abs() > OUTLIER).sum(0).double()),
        (percentiles, x.abs().quantile(x.new_tensor(PERCENTILES), 0)),
    ):
        torch.testing.assert_close(torch.tensor(ours).double(), theirs, rtol=2e-5, atol=1e-5)


def check_weight(ks: Client, restored: Expression, weight: Tensor, dtype: str) -> None:
    """PyTorch's answer goes up to be compared, so that ours need not come back."""
    scale = weight.abs().amax(1, keepdim=True) / QMAX[dtype]
    quotients = (weight / scale).nan_to_num()
    rounded = quotients.round() if dtype == "int8" else quotients.to(getattr(torch, dtype))
    found = ks.compare(restored, rounded.float() * scale, rtol=1e-6, atol=0)
    # The rare quotient that lies on a tie may round either way.
    assert found.mismatches <= 1 + 1e-4 * weight.numel(), found


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--text", type=Path, nargs="+", default=MANUAL, help="files to read")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the 8-bit weights there")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    tokens = read_tokens(tokenizer, options.text, BATCHES * ROWS, LENGTH)
    with connect(options) as service:
        calibrate(service, model.base_model, tokens)
        quantize(service, model.base_model, options.save)


if __name__ == "__main__":
    main()
