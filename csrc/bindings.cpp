// Translates Python's arguments into the jobs of common/problem.h. ctrlfast._rates has checked them
// and allocated the outputs; _native.pyi has the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <limits>

#include "bindings_gate.h"
#include "cpu/backend.h"
#include "cuda/backend.h"

#ifndef CTRLFAST_MODULE
#define CTRLFAST_MODULE _native
#endif

namespace ctrlfast {
namespace {

Precision precision_of(py::handle name) {
  const auto is = [&](const char* text) {
    return PyUnicode_CompareWithASCIIString(name.ptr(), text) == 0;
  };
  return is("auto")      ? Precision::automatic
         : is("float32") ? Precision::float32
                         : Precision::float64;
}

Family family_of(py::handle object) {
  Family family;
  family.alpha_scale = CF_FIELD(object, alpha_scale).cast<double>();
  if (!family.present()) return family;
  family.constant = CF_FIELD(object, constant).cast<double>();
  family.per_source = CF_FIELD(object, per_source).cast<double>();
  family.per_pair = CF_FIELD(object, per_pair).cast<double>();
  return family;
}

// Called before each CPU job that may use threads. It is never released.
py::handle thread_hook;

// Lets Ctrl-C stop a CPU job. Other threads get no signals, and must not contend for the GIL.
unsigned long main_thread;
void poll_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

template <class Job>
std::size_t enqueue(const Job& job, const Gate& gate, py::handle place) {
  constexpr std::uintptr_t kAlignment = 256;
  cuda::Launch launch{item(place, 0).cast<int>(), address(item(place, 1))};
  py::object workspace;
  for (;;) {
    const std::size_t needed = cuda::run(job, launch);
    if (needed <= launch.workspace_bytes) return needed;
    workspace = item(place, 2)(needed + kAlignment);
    if (workspace.is_none()) return needed;
    const auto start = reinterpret_cast<std::uintptr_t>(gate.output(workspace));
    launch.workspace = reinterpret_cast<void*>(start + -start % kAlignment);
    launch.workspace_bytes = needed;
  }
}

template <class Job>
std::size_t submit(const Job& job, const Gate& gate, py::handle launch) {
  if (!launch.is_none()) return enqueue(job, gate, launch);
  if (thread_hook && cpu::threads() > 1) thread_hook();
  const py::gil_scoped_release unlocked;
  cpu::run(job, poll_signals);
  return 0;
}

// The job of a `Request`, without its outputs.
Rates rates_of(Gate& gate, py::handle request) {
  Rates job;
  const bool normalize = CF_FIELD(request, normalize).ptr() == Py_True;
  job.source[0] =
      gate.source(CF_FIELD(request, rows1), CF_FIELD(request, labels1),
                  CF_FIELD(request, membership), CF_FIELD(request, mask1), normalize, job.batch);
  job.source[1].rows = gate.input(CF_FIELD(request, rows2)).strided(job.batch, 2);
  job.source[1].labels = gate.input(CF_FIELD(request, labels2)).strided(job.batch, 1);
  job.source[1].mask = gate.input(CF_FIELD(request, mask2)).strided(job.batch, 1);
  job.source[1].normalize = normalize;
  job.classes = CF_FIELD(request, n_classes).cast<Index>();
  const py::object terms = CF_FIELD(request, terms);
  job.pooled[0] = family_of(CF_FIELD(terms, pooled1));
  job.pooled[1] = family_of(CF_FIELD(terms, pooled2));
  job.within[0] = family_of(CF_FIELD(terms, within1));
  job.within[1] = family_of(CF_FIELD(terms, within2));
  job.joint = family_of(CF_FIELD(terms, joint));
  job.term_weights = static_cast<const double*>(gate.input(CF_FIELD(request, term_weights)).data);
  job.eps_sq = gate.eps_sq(CF_FIELD(request, eps_sq));
  job.precision = precision_of(CF_FIELD(request, precision));
  return job;
}

std::size_t rates(py::handle library, py::handle launch, py::handle request, py::handle result) {
  Gate gate(library);
  Rates job = rates_of(gate, request);
  job.total = gate.output(CF_FIELD(result, total));
  job.values = gate.output(CF_FIELD(result, values));
  job.gradient[0] = gate.output(CF_FIELD(result, gradient1));
  job.gradient[1] = gate.output(CF_FIELD(result, gradient2));
  job.gradient_membership = gate.output(CF_FIELD(result, gradient_membership));
  return job.batch.size ? submit(job, gate, launch) : 0;
}

std::size_t hessian_products(py::handle library, py::handle launch, py::handle request,
                             py::handle result) {
  Gate gate(library);
  HessianProducts job;
  job.rates = rates_of(gate, request);
  if (job.rates.source[0].membership.data)
    throw py::value_error("hessian_products needs hard labels");
  job.direction[0] = gate.input(CF_FIELD(request, direction1)).strided(job.rates.batch, 2);
  job.direction[1] = gate.input(CF_FIELD(request, direction2)).strided(job.rates.batch, 2);
  job.product[0] = gate.output(CF_FIELD(result, gradient1));
  job.product[1] = gate.output(CF_FIELD(result, gradient2));
  return job.rates.batch.size ? submit(job, gate, launch) : 0;
}

std::size_t grams(py::handle library, py::handle launch, py::handle rows, py::handle labels,
                  py::handle membership, py::handle mask, bool normalize, Index classes,
                  py::handle grams, py::handle masses) {
  Gate gate(library);
  Grams job;
  job.source = gate.source(rows, labels, membership, mask, normalize, job.batch);
  job.classes = classes;
  job.grams = gate.output<double>(grams);
  job.masses = gate.output<double>(masses);
  return job.batch.size ? submit(job, gate, launch) : 0;
}

std::size_t factors(py::handle library, py::handle launch, py::handle matrices, py::handle eps_sq,
                    py::handle precision, py::handle values, py::handle gradient) {
  Gate gate(library);
  Factors job;
  const View view = gate.input(matrices);
  job.batch = view.batch();
  job.matrices = view.strided(job.batch, 2);
  job.moment = !eps_sq.is_none();
  job.eps_sq = gate.eps_sq(eps_sq);
  job.precision = precision_of(precision);
  job.values = gate.output(values);
  job.gradient = gate.output(gradient);
  return job.batch.size ? submit(job, gate, launch) : 0;
}

std::size_t products(py::handle library, py::handle launch, py::handle rows, py::handle labels,
                     py::handle membership, py::handle mask, bool normalize, py::handle operators,
                     py::handle gradient, py::handle gradient_membership) {
  Gate gate(library);
  Products job;
  job.source = gate.source(rows, labels, membership, mask, normalize, job.batch);
  const View view = gate.input(operators);
  job.classes = view.shape[job.batch.rank];
  job.operators = static_cast<const double*>(view.data);
  job.gradient = gate.output(gradient);
  job.gradient_membership = gate.output(gradient_membership);
  return job.batch.size ? submit(job, gate, launch) : 0;
}

// One more than the largest label, for labels in the host's memory.
Index count_classes(py::handle library, py::handle labels) {
  Gate gate(library);
  const View view = gate.input(labels);
  const Batch batch = view.batch(1);
  const Strided y = view.strided(batch, 1);
  Index largest = 0;
  const auto search = [&](const auto* start) {
    for (Index i = 0; i < y.rows; ++i) largest = std::max<Index>(largest, start[i * y.row_stride]);
  };
  for (Index entry = 0; entry < batch.size; ++entry) {
    if (y.dtype == Dtype::i32) {
      search(static_cast<const std::int32_t*>(y.data) + batch.offset(y, entry));
    } else {
      search(static_cast<const std::int64_t*>(y.data) + batch.offset(y, entry));
    }
  }
  return std::min(largest, std::numeric_limits<Index>::max() - 1) + 1;
}

std::size_t decoder_phase(py::handle library, py::handle launch, py::handle code_rows,
                          py::handle code_labels, Index classes, Index largest_class,
                          py::handle encoder_matrix, py::handle decoder, py::handle first_moment,
                          py::handle second_moment, double eps_sq, double rate, Index steps_taken,
                          Index steps, bool stiefel) {
  Gate gate(library);
  const View codes = gate.input(code_rows), labels = gate.input(code_labels);
  const View encoder = gate.input(encoder_matrix);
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
  job.decoder = gate.input(decoder).matrix(D, d, job.dtype);
  job.first_moment = gate.input(first_moment).matrix(D, d, job.dtype);
  const View second = gate.input(second_moment);
  job.second_moment = stiefel ? second.data : second.matrix(D, d, job.dtype);
  return submit(job, gate, launch);
}

}  // namespace
}  // namespace ctrlfast

PYBIND11_MODULE(CTRLFAST_MODULE, module) {
  using namespace ctrlfast;
  using namespace py::literals;
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  // The thread that forks is the child's main one.
  py::module_::import("os").attr("register_at_fork")(
      "after_in_child"_a = py::cpp_function([] { main_thread = PyThread_get_thread_ident(); }));

  module.def("rates", rates, "gate"_a, "launch"_a, "request"_a, "result"_a);
  module.def("hessian_products", hessian_products, "gate"_a, "launch"_a, "request"_a, "result"_a);
  module.def("grams", grams, "gate"_a, "launch"_a, "rows"_a, "labels"_a, "membership"_a, "mask"_a,
             "normalize"_a, "n_classes"_a, "grams"_a, "masses"_a);
  module.def("factors", factors, "gate"_a, "launch"_a, "matrices"_a, "eps_sq"_a, "precision"_a,
             "values"_a, "gradient"_a);
  module.def("products", products, "gate"_a, "launch"_a, "rows"_a, "labels"_a, "membership"_a,
             "mask"_a, "normalize"_a, "operators"_a, "gradient"_a, "gradient_membership"_a);
  module.def("decoder_phase", decoder_phase, "gate"_a, "launch"_a, "codes"_a, "labels"_a,
             "n_classes"_a, "largest_class"_a, "encoder"_a, "decoder"_a, "first_moment"_a,
             "second_moment"_a, "eps_sq"_a, "rate"_a, "steps_taken"_a, "steps"_a, "stiefel"_a);
  module.def("count_classes", count_classes);
  module.def("set_thread_hook", [](py::function hook) { thread_hook = hook.release(); });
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
