"""Make labelled sets of sentence and image embeddings, for the accuracy benchmarks.

    pip install transformers
    python -m bench.embeddings OUT --mnist FOLDER --data FOLDER

Sentences are the opening paragraphs of installed libraries' docstrings, labelled by the package
that holds them. Images are MNIST's digits and COIL-20's objects. The models come from Hugging Face.
"""

import argparse
import ast
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import ctrlfast as cf
from bench import real_sets

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PER_CLASS = 150
TOPICS = {
    "scipy": "integrate interpolate linalg ndimage optimize signal sparse spatial special stats",
    "python": "asyncio email http importlib logging multiprocessing tkinter unittest urllib xml",
}
# What both image models expect of each colour channel.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def paragraphs(package: str) -> Iterator[str]:
    """The opening paragraph of each docstring in a package's source."""
    for path in sorted(Path(importlib.util.find_spec(package).origin).parent.rglob("*.py")):
        if "tests" in path.parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                if len(words) >= 5:
                    yield " ".join(words)


def sentence_set(packages: Sequence[str]) -> real_sets.Labelled:
    generator, texts, labels = np.random.default_rng(0), [], []
    for label, package in enumerate(packages):
        chosen = generator.permutation(sorted(set(paragraphs(package))))[:PER_CLASS].tolist()
        texts += chosen
        labels += [label] * len(chosen)
    tokenizer = AutoTokenizer.from_pretrained(SENTENCE_MODEL)
    model = AutoModel.from_pretrained(SENTENCE_MODEL)
    # Sentences of like length share a batch, so that little of it is padding.
    order = np.argsort([len(text) for text in texts], kind="stable")
    rows = np.empty((len(texts), model.config.hidden_size), np.float32)
    for batch in np.array_split(order, len(order) // 32):
        tokens = tokenizer(
            [texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt"
        )
        summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        rows[batch] = torch.nn.functional.normalize(summed).numpy()
    return rows, np.array(labels)


def image_rows(name: str, images: np.ndarray, side: int) -> np.ndarray:
    """The pooled features of grey images, which are first resized to `side` pixels."""
    model = AutoModel.from_pretrained(name)
    mean, deviation = torch.tensor([_MEAN, _DEVIATION])[..., None, None]
    rows = []
    for batch in torch.tensor(images / images.max(), dtype=torch.float32).split(50):
        pixels = torch.nn.functional.interpolate(batch[:, None], side, mode="bilinear")
        rows.append(model((pixels - mean) / deviation).pooler_output.flatten(1))
    return torch.cat(rows).numpy()


def sets(mnist: Path, data: Path) -> Iterator[tuple[str, real_sets.Labelled]]:
    yield "scipy-minilm", sentence_set([f"scipy.{name}" for name in TOPICS["scipy"].split()])
    yield "python-minilm", sentence_set(TOPICS["python"].split())
    X, y = cf.datasets.load_mnist(mnist, "test")
    digits = X[:1500].reshape(-1, 28, 28)
    yield "mnist-resnet50", (image_rows("microsoft/resnet-50", digits, 64), y[:1500])
    X, y = real_sets.load("COIL20", data)
    objects = X.reshape(-1, 32, 32).transpose(0, 2, 1)
    yield "coil-dinov2", (image_rows("facebook/dinov2-small", objects, 56), y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mnist", type=Path, required=True, help="the folder of IDX files")
    parser.add_argument("--data", type=Path, required=True, help="the folder of COIL20.mat")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    with torch.inference_mode():
        for name, (X, y) in sets(args.mnist, args.data):
            np.savez(args.out / name, X=X, y=y)
            print(name, X.shape, np.unique(y, return_counts=True)[1], flush=True)


if __name__ == "__main__":
    main()
