// Translates Python's arguments into the jobs of common/problem.h. ctrlfast._rates has checked them
// and allocated the outputs; _native.pyi has the signatures.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>

#include "cpu/backend.h"
#include "cuda/backend.h"

#ifndef CTRLFAST_MODULE
#define CTRLFAST_MODULE _native
#endif

namespace py = pybind11;

namespace ctrlfast {
namespace {

py::handle item(py::handle tuple, Py_ssize_t i) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), i);
  if (!found) throw py::error_already_set();
  return found;
}

void* address(py::handle number) { return reinterpret_cast<void*>(number.cast<std::uintptr_t>()); }

// A NumPy array, a tuple (address, dtype code, shape, strides in elements), or None.
struct View {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int rank = 0;
  Index shape[kMaxBatchRank + 2], strides[kMaxBatchRank + 2];

  explicit View(py::handle object) {
    if (object.is_none()) return;
    if (PyTuple_Check(object.ptr())) {
      data = address(item(object, 0));
      dtype = static_cast<Dtype>(item(object, 1).cast<int>());
      set_rank(py::len(item(object, 2)));
      for (int axis = 0; axis < rank; ++axis) {
        shape[axis] = item(item(object, 2), axis).cast<Index>();
        strides[axis] = item(item(object, 3), axis).cast<Index>();
      }
      return;
    }
    if (!py::isinstance<py::array>(object)) throw py::type_error("expected an array or a view");
    const auto array = py::reinterpret_borrow<py::array>(object);
    const Index size = array.itemsize();
    data = const_cast<void*>(array.data());
    if (array.dtype().kind() == 'f') {
      dtype = size == 2 ? Dtype::f16 : size == 4 ? Dtype::f32 : Dtype::f64;
    } else {
      dtype = size == 4 ? Dtype::i32 : Dtype::i64;
    }
    set_rank(array.ndim());
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = array.shape()[axis];
      strides[axis] = array.strides()[axis] / size;
    }
  }

  void set_rank(std::size_t axes) {
    if (axes > kMaxBatchRank + 2) throw py::value_error("too many axes");
    rank = static_cast<int>(axes);
  }

  // The axes before the last two.
  Batch batch() const {
    Batch batch;
    for (; batch.rank < rank - 2; ++batch.rank)
      batch.size *= batch.shape[batch.rank] = shape[batch.rank];
    return batch;
  }

  // As matrices (inner = 2) or vectors (inner = 1), broadcast over `batch`.
  Strided strided(const Batch& batch, int inner) const {
    if (rank < inner) return {};
    const int outer = rank - inner;
    if (outer > batch.rank) throw py::value_error("too many batch axes");
    Strided array{data, dtype, shape[outer], 1, strides[outer], 1};
    if (inner == 2) {
      array.cols = shape[outer + 1];
      array.col_stride = strides[outer + 1];
    }
    for (int axis = 0; axis < outer; ++axis) {
      array.batch_strides[batch.rank - outer + axis] = shape[axis] == 1 ? 0 : strides[axis];
    }
    return array;
  }

  // The data of an array that must be rows × cols, of this type, and in C order.
  void* matrix(Index rows, Index cols, Dtype type) const {
    if (rank != 2 || dtype != type || shape[0] != rows || shape[1] != cols ||
        (rows > 1 && strides[0] != cols) || (cols > 1 && strides[1] != 1)) {
      throw py::value_error(
          "the decoder phase needs C-ordered arrays of one dtype and matching shapes");
    }
    return data;
  }
};

template <class T = void>
T* data_of(py::handle object) {
  if (PyTuple_Check(object.ptr())) return static_cast<T*>(address(item(object, 0)));
  return static_cast<T*>(View(object).data);
}

// From the first three views: rows, labels and membership.
template <class Job>
Source first_source(py::handle views, Job& job) {
  const View rows(item(views, 0));
  job.batch = rows.batch();
  return {rows.strided(job.batch, 2), View(item(views, 1)).strided(job.batch, 1),
          View(item(views, 2)).strided(job.batch, 2)};
}

EpsSq eps_sq_of(py::handle object) {
  if (PyFloat_Check(object.ptr())) return {PyFloat_AS_DOUBLE(object.ptr())};
  const View view(object);
  return {1, view.data, view.dtype};
}

cuda::Launch launch_of(py::handle launch) {
  return {item(launch, 0).cast<int>(), address(item(launch, 1)), address(item(launch, 2)),
          item(launch, 3).cast<std::size_t>()};
}

template <class Job, class... ForCpu>
std::size_t submit(const Job& job, py::handle launch, const ForCpu&... for_cpu) {
  if (!launch.is_none()) return cuda::run(job, launch_of(launch));
  const py::gil_scoped_release unlocked;
  cpu::run(job, for_cpu...);
  return 0;
}

std::size_t rates(py::handle views, py::handle terms, Index classes, int precision,
                  py::handle launch) {
  Rates job;
  job.source[0] = first_source(views, job);
  job.source[1].rows = View(item(views, 3)).strided(job.batch, 2);
  job.source[1].labels = View(item(views, 4)).strided(job.batch, 1);
  job.classes = classes;
  Family* families[] = {&job.pooled[0], &job.pooled[1], &job.within[0], &job.within[1], &job.joint};
  for (int f = 0; f < 5; ++f) {
    const auto field = [&](int i) { return item(item(terms, f), i).cast<double>(); };
    *families[f] = {field(3), field(0), field(1), field(2)};
  }
  job.term_weights = data_of<double>(item(views, 5));
  job.eps_sq = eps_sq_of(item(views, 6));
  job.precision = static_cast<Precision>(precision);
  job.total = data_of(item(views, 7));
  job.values = data_of(item(views, 8));
  job.gradient[0] = data_of(item(views, 9));
  job.gradient[1] = data_of(item(views, 10));
  job.gradient_membership = data_of(item(views, 11));
  return job.batch.size ? submit(job, launch) : 0;
}

std::size_t grams(py::handle views, Index classes, py::handle launch) {
  Grams job;
  job.source = first_source(views, job);
  job.classes = classes;
  job.grams = data_of<double>(item(views, 3));
  job.masses = data_of<double>(item(views, 4));
  return job.batch.size ? submit(job, launch) : 0;
}

std::size_t factors(py::handle views, int precision, py::handle launch) {
  Factors job;
  const View matrices(item(views, 0));
  job.batch = matrices.batch();
  job.matrices = matrices.strided(job.batch, 2);
  job.moment = !item(views, 1).is_none();
  job.eps_sq = eps_sq_of(item(views, 1));
  job.precision = static_cast<Precision>(precision);
  job.values = data_of(item(views, 2));
  job.gradient = data_of(item(views, 3));
  return job.batch.size ? submit(job, launch) : 0;
}

std::size_t products(py::handle views, Index classes, py::handle launch) {
  Products job;
  job.source = first_source(views, job);
  job.classes = classes;
  job.operators = data_of<double>(item(views, 3));
  job.gradient = data_of(item(views, 4));
  job.gradient_membership = data_of(item(views, 5));
  return job.batch.size ? submit(job, launch) : 0;
}

std::size_t decoder_phase(py::handle views, Index classes, Index largest_class, double eps_sq,
                          double rate, Index steps_taken, Index steps, bool stiefel,
                          py::handle launch) {
  const View codes(item(views, 0)), labels(item(views, 1)), encoder(item(views, 2));
  if (codes.rank != 2 || encoder.rank != 2 ||
      (codes.dtype != Dtype::f32 && codes.dtype != Dtype::f64) || labels.rank != 1 ||
      labels.dtype != Dtype::i64 || labels.shape[0] != codes.shape[0] ||
      (labels.shape[0] > 1 && labels.strides[0] != 1)) {
    throw py::value_error(
        "the decoder phase needs float matrices, and an int64 label for each row");
  }
  const Index n = codes.shape[0], d = codes.shape[1], D = encoder.shape[1];
  DecoderPhase job;
  job.dtype = codes.dtype;
  job.rows = n;
  job.features = D;
  job.components = d;
  job.classes = classes;
  job.largest_class = largest_class;
  job.codes = codes.matrix(n, d, job.dtype);
  job.labels = static_cast<const Index*>(labels.data);
  job.encoder = encoder.matrix(d, D, job.dtype);
  job.eps_sq = eps_sq;
  job.rate = rate;
  job.stiefel = stiefel;
  job.steps_taken = steps_taken;
  job.steps = steps;
  job.decoder = View(item(views, 3)).matrix(D, d, job.dtype);
  job.first_moment = View(item(views, 4)).matrix(D, d, job.dtype);
  job.second_moment =
      stiefel ? data_of(item(views, 5)) : View(item(views, 5)).matrix(D, d, job.dtype);
  return submit(job, launch, [] {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  });
}

}  // namespace
}  // namespace ctrlfast

PYBIND11_MODULE(CTRLFAST_MODULE, module) {
  using namespace ctrlfast;
  module.def("rates", rates);
  module.def("grams", grams);
  module.def("factors", factors);
  module.def("products", products);
  module.def("decoder_phase", decoder_phase);
  module.def("cuda_built", cuda::built);
  module.def("cuda_device_count", cuda::device_count);
  module.def("cuda_build", cuda::build_id);
  module.def("cuda_device", cuda::device_facts);
  module.def("cuda_settings", cuda::settings);
  module.def("cuda_set_setting", cuda::set_setting);
  module.def("cpu_isa", cpu::instruction_set);
  module.def("cpu_isas", cpu::instruction_sets);
  module.def("set_cpu_isa", cpu::use_instruction_set);
  module.def("threads", cpu::threads);
  module.def("set_threads", cpu::set_threads);
}
