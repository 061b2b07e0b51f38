import sys
from pathlib import Path

import numpy as np

import ctrlfast as cf
from saved_models import LABELS, SETTINGS, X, make_model, outputs

folder = Path(__file__).with_name(sys.argv[1])
folder.mkdir()
for name in SETTINGS:
    model = make_model(name).fit(X, LABELS)
    cf.save(model, folder / f"{name}.ctrl")
    np.savez(folder / f"{name}.npz", rows=X, **outputs(model, X))
