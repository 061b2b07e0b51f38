"""Train a small network on scikit-learn's digits with MCR2Loss; classify by nearest subspace."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from ctrlfast.torch import MCR2Loss

CLASSES, WIDTH, RANK = 10, 64, 5


def embed(network: nn.Module, X: Tensor) -> Tensor:
    # The rate grows with the features' scale, so they must be normalised.
    return nn.functional.normalize(network(X), dim=1)


def nearest_subspace(Z_train: Tensor, y_train: Tensor, Z: Tensor) -> Tensor:
    """For each row of Z, the class whose leading directions hold most of it."""
    bases = [torch.linalg.svd(Z_train[y_train == j]).Vh[:RANK] for j in range(CLASSES)]
    return torch.stack([(Z @ basis.T).norm(dim=1) for basis in bases]).argmax(0)


def main() -> float:
    torch.manual_seed(0)
    X, y = load_digits(return_X_y=True)
    split = train_test_split((X / 16).astype("float32"), y, stratify=y, random_state=0)
    X_train, X_test, y_train, y_test = map(torch.as_tensor, split)

    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, WIDTH))
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    criterion = MCR2Loss(eps_sq=0.5, n_classes=CLASSES)
    for epoch in range(1, 61):
        for batch in torch.randperm(len(X_train)).chunk(3):
            Z = embed(network, X_train[batch])
            loss, parts = criterion(Z, y_train[batch], return_parts=True)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 10 == 0:
            print(
                f"epoch {epoch}: R {parts['rate']:.2f}, within classes {parts['compression']:.2f}"
            )

    with torch.no_grad():
        predicted = nearest_subspace(embed(network, X_train), y_train, embed(network, X_test))
    accuracy = (predicted == y_test).float().mean().item()
    print(f"held-out accuracy by nearest subspace: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
