// From Python's arrays to pointers, shapes and strides. Nothing else in the extension reads one.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/problem.h"

namespace ctrlfast {

namespace py = pybind11;

// The layout of what DLPack 1's C exchange table offers, as far as it is used here.
namespace dlpack {

enum Code : std::uint8_t { kFloat = 2, kBfloat = 4 };

struct Tensor {
  void* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*borrow)(void* object, Tensor* out);  // 0, or a Python error is set
};

}  // namespace dlpack

inline py::handle item(py::handle tuple, Py_ssize_t i) {
  PyObject* found = PyTuple_GetItem(tuple.ptr(), i);
  if (!found) throw py::error_already_set();
  return found;
}

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A Python string, made once for each place that names it.
#define CF_NAME(name)                                                \
  [] {                                                               \
    static PyObject* const text = PyUnicode_InternFromString(#name); \
    return text;                                                     \
  }()
#define CF_FIELD(object, name) owned(PyObject_GetAttr((object).ptr(), CF_NAME(name)))

inline void* address(py::handle number) {
  return reinterpret_cast<void*>(number.cast<std::uintptr_t>());
}

// A NumPy array, a borrowed tensor, what `Library.view` returns, or None.
struct View {
  static constexpr std::size_t kMaxRank = kMaxBatchRank + 3;

  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  int rank = 0;
  Index shape[kMaxRank], strides[kMaxRank];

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
    dtype = dtype_of(array.dtype().kind() == 'f', 8 * size);
    set_rank(array.ndim());
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = array.shape()[axis];
      strides[axis] = array.strides()[axis] / size;
    }
  }

  explicit View(const dlpack::Tensor& tensor)
      : data(static_cast<char*>(tensor.data) + tensor.byte_offset),
        dtype(tensor.code == dlpack::kBfloat
                  ? Dtype::bf16
                  : dtype_of(tensor.code == dlpack::kFloat, tensor.bits)) {
    set_rank(tensor.rank);
    std::copy_n(tensor.shape, rank, shape);
    std::copy_n(tensor.strides, rank, strides);
  }

  static Dtype dtype_of(bool is_float, Index bits) {
    if (!is_float) return bits == 8 ? Dtype::boolean : bits == 32 ? Dtype::i32 : Dtype::i64;
    return bits == 16 ? Dtype::f16 : bits == 32 ? Dtype::f32 : Dtype::f64;
  }

  void set_rank(std::size_t axes) {
    if (axes > kMaxRank) throw py::value_error("too many axes");
    rank = static_cast<int>(axes);
  }

  // The axes before the last `inner`.
  Batch batch(int inner = 2) const {
    if (rank - inner > kMaxBatchRank) throw py::value_error("too many batch axes");
    Batch batch;
    for (; batch.rank < rank - inner; ++batch.rank)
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

// Every array of a job passes through here. NumPy's arrays and plain tensors are read directly, and
// any other goes to its library, which may make a copy. The gate keeps that alive.
class Gate {
 public:
  explicit Gate(py::handle library) : library_(library) {
    if (library.is_none()) return;
    const py::object type = CF_FIELD(library, exchanged_type);
    if (type.is_none()) return;
    const py::object capsule = CF_FIELD(type, __dlpack_c_exchange_api__);
    exchange_ =
        static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!exchange_) throw py::error_already_set();
    if (exchange_->major == 1 && exchange_->borrow) exchanged_type_ = type;
  }

  View input(py::handle array) {
    if (array.is_none() || library_.is_none()) return View(array);
    // A pending negation does not show in a tensor's memory.
    const auto tensor = borrow(array);
    if (tensor &&
        owned(PyObject_CallMethodNoArgs(array.ptr(), CF_NAME(is_neg))).ptr() == Py_False) {
      return View(*tensor);
    }
    return View(views_.emplace_back(call(CF_NAME(view), array)));
  }

  template <class T = void>
  T* output(py::handle array) const {
    if (array.is_none() || library_.is_none()) return static_cast<T*>(View(array).data);
    if (const auto tensor = borrow(array)) return static_cast<T*>(View(*tensor).data);
    return static_cast<T*>(address(call(CF_NAME(address), array)));
  }

  EpsSq eps_sq(py::handle object) {
    if (PyFloat_Check(object.ptr())) return {PyFloat_AS_DOUBLE(object.ptr())};
    const View view = input(object);
    return {1, view.data, view.dtype};
  }

  // The rows also give the job its `batch`.
  Source source(py::handle rows, py::handle labels, py::handle membership, py::handle mask,
                bool normalize, Batch& batch) {
    const View view = input(rows);
    batch = view.batch();
    return {view.strided(batch, 2), input(labels).strided(batch, 1),
            input(membership).strided(batch, 2), input(mask).strided(batch, 1), normalize};
  }

 private:
  // Only from a tensor of exactly the plain type, with memory behind it.
  std::optional<dlpack::Tensor> borrow(py::handle array) const {
    if (!py::type::handle_of(array).is(exchanged_type_)) return {};
    dlpack::Tensor tensor;
    if (exchange_->borrow(array.ptr(), &tensor) != 0) {
      PyErr_Clear();
      return {};
    }
    if (!tensor.data || (tensor.rank > 0 && !tensor.strides)) return {};
    return tensor;
  }

  py::object call(PyObject* method, py::handle array) const {
    return owned(PyObject_CallMethodOneArg(library_.ptr(), method, array.ptr()));
  }

  py::handle library_, exchanged_type_;
  const dlpack::Exchange* exchange_ = nullptr;
  std::vector<py::object> views_;
};

}  // namespace ctrlfast
