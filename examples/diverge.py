"""Find the layer where two runs part. The second run has one weight rounded to bfloat16."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from common import (
    MANUAL,
    Module,
    Tensor,
    connect,
    layer_outputs,
    load_model,
    parser_for,
    read_tokens,
)
from kernelserve import Comparison

ROWS, LENGTH = 4, 128
RTOL, ATOL = 1e-4, 1e-4


def has_weight(layer: Module) -> bool:
    return hasattr(layer, "weight")


def check(found: Comparison, x: Tensor, expected: Tensor) -> None:
    x, expected = x.double(), expected.double()
    error = x - expected
    # An element that lies on its tolerance may fall to either side in float32.
    fewest, most = (
        (~torch.isclose(x, expected, RTOL * slack, ATOL * slack)).sum()
        for slack in (1.00001, 0.99999)
    )
    assert fewest <= int(found.mismatches) <= most
    ours = torch.tensor([float(found.max_abs_error), float(found.rel_l2_error)]).double()
    theirs = torch.stack([error.abs().max(), error.norm() / expected.norm()])
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--text", type=Path, nargs="+", default=MANUAL, help="files to read")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="dump both runs there")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)
    tokens = read_tokens(tokenizer, options.text, ROWS, LENGTH)

    before = layer_outputs(model, tokens, has_weight)
    linear = [name for name in before if model.get_submodule(name).weight.ndim == 2]
    culprit = linear[len(linear) // 2]
    weight = model.get_submodule(culprit).weight
    weight.copy_(weight.bfloat16())
    after = layer_outputs(model, tokens, has_weight)

    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        save_file(before, options.save / "before.safetensors")
        save_file(after, options.save / "after.safetensors")

    with connect(options) as service:
        print(f"{'layer':32} {'mismatches':>10} {'max error':>10} {'relative':>10}")
        first = None
        for name in before:
            with service.put(after[name]) as x, service.put(before[name]) as expected:
                found = service.ks.compare(x, expected, rtol=RTOL, atol=ATOL)
            errors = f"{found.max_abs_error:10.2e} {found.rel_l2_error:10.2e}"
            print(f"{name:32} {found.mismatches:10} {errors}")
            if first is None and not found.ok:
                first = name
            check(found, after[name], before[name])
        print(f"\nThe runs part at {first}. The rounded weight is that of {culprit}.")


if __name__ == "__main__":
    main()
