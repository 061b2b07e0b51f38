import io

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast import metrics, plots

Figure = pytest.importorskip("matplotlib.figure").Figure


def test_report_draws_its_numbers_and_keeps_labels_as_text():
    X, y = cf.datasets.make_subspaces(20, 12, [2, 3], random_state=0)
    names = np.array([r"$\nope{$", "_hidden"])
    measured = metrics.evaluate(cf.CTRLMSP(8).fit(X, names[y]), X, names[y])
    figure = plots.report(measured)
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    _, codes, spectra, residuals = figure.axes
    assert np.array_equal(codes.images[0].get_array(), measured.cosine_map.cosines)
    assert np.array_equal(spectra.lines[1].get_ydata(), measured.spectra["_hidden"])
    assert [text.get_text() for text in spectra.get_legend().get_texts()] == names.tolist()
    assert sum(bar.get_height() for bar in residuals.patches) == 40
    assert figure.canvas.manager is None


def test_report_without_labels_compares_spectra_on_one_scale():
    X, _ = cf.datasets.make_subspaces(20, 12, 3, random_state=0)
    data, codes, _ = plots.report(metrics.evaluate(cf.CTRLSSP(5).fit(X), X)).axes
    assert data.get_ylim() == codes.get_ylim()
    assert data.lines[0].get_ydata()[:3] == pytest.approx(codes.lines[0].get_ydata()[:3])


def test_panels_draw_into_given_axes():
    figure = Figure()
    ax = figure.subfigures(1, 2)[0].subplots()
    assert plots.residuals(np.zeros(5), ax=ax) is figure


def test_history_has_a_panel_per_objective():
    figure = plots.history({"Q": np.array([1.0, 2]), "C": np.array([-3.0, 0])})
    drawn = {ax.get_title(): ax.lines[0].get_ydata().tolist() for ax in figure.axes}
    assert drawn == {"Q": [1, 2], "C": [-3, 0]}


def test_decoded_images_stand_below_their_originals():
    X = np.arange(18.0).reshape(3, 6)
    images = [ax.images[0].get_array() for ax in plots.decoded(X, -X, shape=(2, 3)).axes]
    assert np.array_equal(images, np.vstack([X, -X]).reshape(6, 2, 3))
    with pytest.raises(ValueError, match="pass shape"):
        plots.decoded(X, X)


def test_clusters_show_as_blocks_beside_their_spectra():
    X, _ = cf.datasets.make_subspaces([40, 20], 12, [2, 3], alpha=1, random_state=0)
    model = cf.SubspaceClustering(2, random_state=0).fit(np.random.default_rng(0).permutation(X))
    affinity, spectra = plots.clusters(model).axes
    image = affinity.images[0].get_array()
    assert image.sum() == pytest.approx(model.affinity_matrix_.sum())
    assert image[:40, 40:].sum() < 0.01 * image.sum()
    assert [(line.get_ydata() > 1e-3).sum() for line in spectra.lines] == [2, 3]
    with pytest.raises(TypeError, match="takes a SubspaceClustering"):
        plots.clusters(cf.CTRLMSP())
