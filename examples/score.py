"""Score sentences with a language model: the mean loss of each, without fetching the logits."""

from typing import Any

import numpy as np
import torch

from common import Tensor, connect, load_model, parser_for
from kernelserve import Client, RemoteTensor, lazy

SENTENCES = [
    "The train left the station a few minutes after noon.",
    "Noon the after station left few a train minutes the.",
    "It rained.",
    "She put the kettle on, opened the window, and sat down to read the letter once more.",
]


def mean_losses(ks: Client, logits: RemoteTensor, targets: Tensor, mask: Tensor) -> Any:
    """A token's loss is the log-sum-exp of its logits, less the logit of the token itself."""
    # A batch runs its steps in one round trip, and returns only the last step's result.
    batch = ks.batch()
    is_target = lazy(targets[..., None]) == np.arange(logits.shape[-1])
    chosen = batch.reduce(np.where(is_target, logits, 0), "add", axes=-1)
    losses = batch.logsumexp(logits, axes=-1) - chosen
    # The padding adds to neither the sum nor the count.
    total = batch.reduce(np.where(lazy(mask), losses, 0), "add", axes=-1)
    batch.map(total / batch.reduce(mask, "add", axes=-1))
    return batch.run()[0]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="what to score")
    options = parser.parse_args()
    model, tokenizer = load_model(options.model)

    # Each sentence follows an end of text, so that its first token is predicted too.
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    texts = [tokenizer.eos_token + sentence for sentence in options.sentences]
    inputs = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    logits = model(inputs.input_ids, attention_mask=inputs.attention_mask).logits[:, :-1]
    targets, mask = inputs.input_ids[:, 1:], inputs.attention_mask[:, 1:].bool()

    with connect(options) as service, service.put(logits) as resident:
        losses = torch.as_tensor(mean_losses(service.ks, resident, targets, mask))
        print(f"{'loss':>6} {'perplexity':>11}  sentence")
        for loss, sentence in zip(losses, options.sentences, strict=True):
            print(f"{loss:6.3f} {loss.exp():11.1f}  {sentence}")

        each = torch.nn.functional.cross_entropy(logits.double().mT, targets, reduction="none")
        expected = (each * mask).sum(-1) / mask.sum(-1)
        torch.testing.assert_close(losses.double(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)


if __name__ == "__main__":
    main()
