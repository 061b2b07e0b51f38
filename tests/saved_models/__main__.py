import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline

import ctrlfast as cf
from saved_models import LABELS, SETTINGS, X, make_model, outputs

folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()


def keep(model, name, rows, labels):
    cf.save(model.fit(rows, labels), folder / f"{name}.ctrl")
    np.savez(folder / f"{name}.npz", rows=rows, **outputs(model, rows))


for name in SETTINGS:
    keep(make_model(name), name, X, LABELS)
# Rows that lie on no subspace get another rule. Steps of scikit-learn's are left out, since it
# does not promise to read its own earlier state.
rows, labels = load_iris(return_X_y=True)
keep(cf.CTRLMSP(), "CTRLMSP-iris", rows[::5], labels[::5])
keep(make_pipeline(cf.CTRLSSP(5), make_model("CTRLMSP")), "Pipeline", X, LABELS)
