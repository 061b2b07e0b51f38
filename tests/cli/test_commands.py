"""`ctrlfast cluster`, scores, and saved Pipelines."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
from command_line import NAMES, X, refusal, y
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import ctrlfast as cf

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")
pytest.importorskip("duckdb")

FEATURES = pd.DataFrame(X).add_prefix("x")
QUICK = "-s ridge=0.01 -s n-neighbors=8"


def test_cluster_writes_labels_a_model_and_a_plot(run):
    pytest.importorskip("matplotlib")
    FEATURES.assign(kind=NAMES).to_csv("d.csv")
    printed = run(f"cluster d.csv --label kind {QUICK} -o c.csv --save m.ctrl --plot c.png")
    assert "labels: 1.0000" in printed.out
    clusters = pd.read_csv("c.csv")["cluster"]
    assert cf.metrics.clustering_accuracy(y, clusters) == 1
    assert Path("c.png").read_bytes().startswith(b"\x89PNG")
    run("transform m.ctrl d.csv --predict -o again.parquet")
    assert pd.read_parquet("again.parquet")["label"].tolist() == clusters.tolist()
    assert "use --predict" in refusal(run, "transform m.ctrl d.csv -o Z.npy")
    assert "sparse matrix" in run("info m.ctrl").out
    assert "| accuracy   | 1 " in run("evaluate m.ctrl X.npy y.npy").out
    assert Path("report/clusters.png").exists()


def test_cluster_asks_for_the_axis_that_the_files_labels_fit(run):
    scipy.io.savemat("d.mat", {"x": np.moveaxis(X.reshape(40, 2, 8), 0, 1), "s": y})
    assert "--sample-axis" in run("cluster d.mat -k 1 -o c.npy").err
    assert run(f"cluster d.mat --sample-axis 1 -k 2 {QUICK} -o c.npy").err == ""
    assert cf.metrics.clustering_accuracy(y, np.load("c.npy")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o c.npy --save c.npy", "different files"),
        ("-o c.npy --save X.npy", "also an input"),
        ("-o c.npy --plot c.doc", "must end in"),
        ("-o c.npy --plot absent/c.png", "cannot write"),
        ("-o c.npy --plot c.png", "'plot' extra"),
        ("-o c.npy -k 41", "n_clusters"),
        ("-o c.npy -s k=2", "Invalid parameter 'k'"),
        ("-o c.npy --label kind", "holds arrays"),
        ("-o c.npy --sample-axis 2", "none is axis 2"),
    ],
)
def test_cluster_refuses_before_it_writes(run, no_matplotlib, options, message):
    assert message in refusal(run, f"cluster X.npy {options}")


@pytest.mark.parametrize(
    ("flag", "method", "headings"),
    [
        ("--proba", "predict_proba", ["cat", "émeu"]),
        ("--log-odds", "decision_function", ["émeu"]),
        ("--score", "score_samples", ["score"]),
    ],
)
def test_scores(run, flag, method, headings):
    np.save("names.npy", NAMES)
    assert "gaussian" in run("fit X.npy names.npy -s classifier=gaussian -o m.ctrl").out
    run(f"transform m.ctrl X.npy {flag} -o s.parquet")
    table = pd.read_parquet("s.parquet")
    assert list(table) == headings
    assert np.array_equal(table.to_numpy().squeeze(), getattr(cf.load("m.ctrl"), method)(X))


def test_a_saved_pipeline(run, no_matplotlib):
    pytest.importorskip("skops")
    picked = make_column_transformer((Normalizer(), list(FEATURES)[2:]))
    pipeline = make_pipeline(picked, cf.CTRLMSP(8)).fit(FEATURES, NAMES)
    cf.save(pipeline, "m.ctrl")
    FEATURES.iloc[:, ::-1].assign(kind=NAMES).to_csv("d.csv")
    run("transform m.ctrl d.csv -o Z.npy")
    assert abs(np.load("Z.npy") - pipeline.transform(FEATURES)).max() < 1e-12
    assert "accuracy" in run("evaluate m.ctrl d.csv --label kind").out
    assert "CTRLMSP" in run("info m.ctrl").out

    cf.save(make_pipeline(cf.CTRLSSP(8), LogisticRegression()).fit(X, y), "m.ctrl")
    run("transform m.ctrl X.npy --predict -o p.npy")
    assert np.array_equal(np.load("p.npy"), cf.load("m.ctrl").predict(X))
    assert "ends in LogisticRegression" in refusal(run, "evaluate m.ctrl X.npy y.npy")
