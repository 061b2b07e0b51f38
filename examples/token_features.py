"""Spread out the token features of a pretrained encoder, on a padded batch of sentences.

It needs `pip install transformers`, and downloads the model unless it is given a folder. It trains
for a few steps, and times the loss beside the same loss in plain PyTorch.
"""

import argparse
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from ctrlfast.torch import TotalCodingRateLoss

EPS_SQ = 0.5
SENTENCES = [
    "A coding rate counts the bits that a set of vectors needs.",
    "The ferry left the harbour an hour before the storm.",
    "Bake the loaf until its crust is dark and it sounds hollow.",
    "Nobody had told the new conductor about the missing bassoon.",
    "Glaciers carry stones a long way from the cliffs that shed them.",
    "She moved her knight, and the game was over in four more turns.",
    "The library stays open late on the first Monday of each month.",
    "Tomatoes split when a dry week is followed by heavy rain.",
]


def plain_loss(features: Tensor, mask: Tensor) -> Tensor:
    """The same loss, batched, on the smaller side, with the padding set to zero."""
    units = torch.nn.functional.normalize(features, dim=-1) * mask[..., None]
    _, tokens, d = units.shape
    gram = units @ units.mT if tokens < d else units.mT @ units
    alpha = d / (mask.sum(1) * EPS_SQ)
    lower = torch.linalg.cholesky(torch.eye(gram.shape[-1]) + alpha[:, None, None] * gram)
    return -lower.diagonal(dim1=1, dim2=2).log().sum(1).mean()


def milliseconds(loss: Callable[[Tensor], Tensor], features: Tensor) -> float:
    """For one forward and backward pass of the loss alone."""
    features = features.detach().requires_grad_()
    return 1e3 * min(
        timeit.repeat(lambda: torch.autograd.grad(loss(features), features), number=1, repeat=30)
    )


def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    name = parser.parse_args().model
    encoder = AutoModel.from_pretrained(name)
    texts = [" ".join((SENTENCES * 2)[i % 8 : i % 8 + 1 + i // 4]) for i in range(32)]
    batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    mask = batch["attention_mask"]

    criterion = TotalCodingRateLoss(eps_sq=EPS_SQ, normalize=True)
    optimizer = torch.optim.Adam(encoder.parameters(), lr=2e-5)
    for step in range(5):
        features = encoder(**batch).last_hidden_state
        loss = criterion(features, mask=mask)  # In real training, add this to the task's loss.
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: mean coding rate of a text's tokens {-loss.item():.2f}")

    torch.testing.assert_close(loss, plain_loss(features, mask), rtol=1e-4, atol=0)
    ours = milliseconds(lambda Z: criterion(Z, mask=mask), features)
    plain = milliseconds(lambda Z: plain_loss(Z, mask), features)
    print(f"features {tuple(features.shape)}, of which {mask.float().mean():.0%} are not padding")
    print(f"the loss and its gradient: ctrlfast {ours:.1f} ms, plain PyTorch {plain:.1f} ms")


if __name__ == "__main__":
    main()
