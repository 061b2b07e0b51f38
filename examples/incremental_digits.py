"""Learn scikit-learn's digits two classes at a time, without going back to earlier rows."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import ctrlfast as cf


def main() -> bool:
    """Returns whether the last model predicts as one fitted to all the rows at once does."""
    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, stratify=y, random_state=0)
    model = cf.CTRLMSP()
    for task in np.arange(10).reshape(5, 2):
        new = np.isin(y, task)
        model.partial_fit(X[new], y[new])
        known = np.isin(y_test, model.classes_)
        line = f"digits 0-{task[-1]}: accuracy {model.score(X_test[known], y_test[known]):.1%}"
        if not known.all():
            area = roc_auc_score(known, model.score_samples(X_test))
            line += f", unseen digits told apart with an AUROC of {area:.2f}"
        print(line)
        # Codes rotate with every task: keep rows, and encode them again, rather than codes.
    return np.array_equal(model.predict(X_test), cf.CTRLMSP().fit(X, y).predict(X_test))


if __name__ == "__main__":
    print("the same predictions as one fit:", main())
