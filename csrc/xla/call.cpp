#include "xla/call.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ctrlfast::xla {
namespace {

using abi::Buffer;
using abi::Type;
using std::string_view;

void require(bool holds, string_view name) {
  if (holds) return;
  throw std::invalid_argument("this call to ctrlfast has no valid `" + std::string(name) +
                              "`; was it exported by a later version?");
}

// The number of attributes if none has this name.
Index find_attribute(const abi::Attributes& all, string_view name) {
  Index i = 0;
  while (i < all.count && string_view(all.names[i]->data, all.names[i]->size) != name) ++i;
  return i;
}

template <class Value>
const Value& attribute(const abi::Frame& frame, string_view name, abi::AttributeKind kind) {
  const abi::Attributes& all = frame.attributes;
  const Index i = find_attribute(all, name);
  require(i < all.count && all.kinds[i] == kind, name);
  return *static_cast<const Value*>(all.values[i]);
}

Index integer(const abi::Frame& frame, string_view name, Index least, Index most) {
  const auto& scalar = attribute<abi::Scalar>(frame, name, abi::AttributeKind::scalar);
  require(scalar.type == Type::i64, name);
  const Index value = *static_cast<const Index*>(scalar.data);
  require(least <= value && value <= most, name);
  return value;
}

Dtype dtype_of(const Buffer& buffer, string_view name, bool integral) {
  const Type type = buffer.type;
  if (integral) {
    require(type == Type::i32 || type == Type::i64, name);
    return type == Type::i32 ? Dtype::i32 : Dtype::i64;
  }
  if (type == Type::f16) return Dtype::f16;
  if (type == Type::bf16) return Dtype::bf16;
  require(type == Type::f32 || type == Type::f64, name);
  return type == Type::f32 ? Dtype::f32 : Dtype::f64;
}

// A call's operands or results, by name.
class Named {
 public:
  Named(const abi::Frame& frame, const abi::Buffers& buffers, string_view list)
      : buffers_(buffers), list_(list) {
    const auto& text = attribute<abi::String>(frame, list, abi::AttributeKind::string);
    require(buffers.count <= kMostBuffers, list);
    const char *start = text.data, *end = text.data + text.size;
    for (Index i = 0; i < buffers.count && start < end; start += names_[i++].size() + 1) {
      names_[i] = string_view(start, std::find(start, end, ' ') - start);
    }
  }

  // Null if the call has no such buffer.
  const Buffer* take(string_view name) {
    const Index i = std::find(names_, names_ + buffers_.count, name) - names_;
    if (i == buffers_.count) return nullptr;
    ++taken_;
    return buffers_.buffers[i];
  }

  void require_all_taken() const { require(taken_ == buffers_.count, list_); }

 private:
  static constexpr Index kMostBuffers = 10;
  const abi::Buffers& buffers_;
  string_view list_, names_[kMostBuffers];
  Index taken_ = 0;
};

// The buffers as the job's arrays. Being contiguous, the batch's axes count as one.
class Reader {
 public:
  explicit Reader(const abi::Frame& frame)
      : operands_(frame, frame.operands, "operands"),
        results_(frame, frame.results, "results"),
        first_(operands_.take("rows1")) {
    require(first_ && first_->rank >= 2, "rows1");
    axes_ = first_->rank - 2;
    for (Index axis = 0; axis < axes_; ++axis) batch_.size *= first_->shape[axis];
    batch_.rank = 1;
    batch_.shape[0] = batch_.size;
  }

  const Batch& batch() const { return batch_; }
  Strided first() const { return matrices(first_, "rows1"); }
  Strided matrices(string_view name) { return matrices(operands_.take(name), name); }

  // Labels, or a mask.
  Strided by_row(string_view name, Index rows, bool may_be_boolean = false) {
    const Buffer* y = operands_.take(name);
    if (!y) return {};
    const bool shared = y->rank == 1;
    require(shared ? y->shape[0] == rows : has_shape(*y, {rows}), name);
    const bool is_boolean = may_be_boolean && y->type == Type::boolean;
    const Dtype dtype = is_boolean ? Dtype::boolean : dtype_of(*y, name, true);
    return {y->data, dtype, rows, 1, 1, 1, {shared ? 0 : rows}};
  }

  // With a null pointer if the call has none.
  EpsSq eps_sq() {
    const Buffer* x = operands_.take("eps_sq");
    if (!x) return {};
    require(x->rank == 0 && (x->type == Type::f32 || x->type == Type::f64), "eps_sq");
    return {1, x->data, dtype_of(*x, "eps_sq", false)};
  }

  void* result(string_view name, std::initializer_list<Index> inner) {
    const Buffer* x = results_.take(name);
    if (!x) return nullptr;
    const Type type = first_->type == Type::f64 ? Type::f64 : Type::f32;
    require(x->type == type && has_shape(*x, inner), name);
    return x->data;
  }

  void finish() {
    operands_.take("ballast");
    operands_.require_all_taken();
    results_.require_all_taken();
  }

 private:
  bool has_shape(const Buffer& x, std::initializer_list<Index> inner) const {
    return x.rank == axes_ + static_cast<Index>(inner.size()) &&
           std::equal(x.shape, x.shape + axes_, first_->shape) &&
           std::equal(inner.begin(), inner.end(), x.shape + axes_);
  }

  Strided matrices(const Buffer* x, string_view name) const {
    if (!x) return {};
    require(x->rank == first_->rank, name);
    const Index rows = x->shape[axes_], cols = x->shape[axes_ + 1];
    require(rows > 0 && cols > 0 && has_shape(*x, {rows, cols}), name);
    return {x->data, dtype_of(*x, name, false), rows, cols, cols, 1, {rows * cols}};
  }

  Named operands_, results_;
  const Buffer* first_;
  Index axes_ = 0;
  Batch batch_;
};

Precision precision_of(const abi::Frame& frame) {
  return static_cast<Precision>(integer(frame, "precision", 0, Index(Precision::float64)));
}

void read_families(const abi::Frame& frame, Rates& job) {
  const auto& array = attribute<abi::Array>(frame, "families", abi::AttributeKind::array);
  require(array.type == Type::f64 && array.size == 5 * 4, "families");
  const double* fields = static_cast<const double*>(array.data);
  for (Family* family : {job.pooled, job.pooled + 1, job.within, job.within + 1, &job.joint}) {
    family->constant = *fields++;
    family->per_source = *fields++;
    family->per_pair = *fields++;
    family->alpha_scale = *fields++;
  }
}

// The job without its outputs.
Rates read_terms(const abi::Frame& frame, Reader& call) {
  Rates job;
  job.batch = call.batch();
  job.precision = precision_of(frame);
  job.eps_sq = call.eps_sq();
  read_families(frame, job);

  const Strided Z1 = call.first(), Z2 = call.matrices("rows2"), M = call.matrices("membership");
  const bool paired = job.pooled[1].present() || job.within[1].present() || job.joint.present();
  require(paired ? Z2.cols == Z1.cols && Z2.dtype == Z1.dtype : !Z2.rows, "rows2");
  require(!M.rows || (M.rows == Z1.rows && !paired), "membership");
  job.classes = M.rows ? M.cols : integer(frame, "classes", 1, INT32_MAX);
  const bool normalize = find_attribute(frame.attributes, "normalize") < frame.attributes.count &&
                         integer(frame, "normalize", 0, 1);
  job.source[0] = {Z1, call.by_row("labels1", Z1.rows), M, call.by_row("mask1", Z1.rows, true),
                   normalize};
  job.source[1] = {
      Z2, call.by_row("labels2", Z2.rows), {}, call.by_row("mask2", Z2.rows, true), normalize};
  return job;
}

}  // namespace

Rates read_rates(const abi::Frame& frame) {
  Reader call(frame);
  Rates job = read_terms(frame, call);
  const Strided &Z1 = job.source[0].rows, &Z2 = job.source[1].rows, &M = job.source[0].membership;
  job.total = call.result("total", {});
  job.values = call.result("values", {job.terms()});
  job.gradient[0] = call.result("gradient1", {Z1.rows, Z1.cols});
  job.gradient[1] = call.result("gradient2", {Z2.rows, Z2.cols});
  job.gradient_membership = call.result("gradient_membership", {M.rows, M.cols});
  call.finish();
  return job;
}

HessianProducts read_hessian_products(const abi::Frame& frame) {
  Reader call(frame);
  HessianProducts job;
  job.rates = read_terms(frame, call);
  require(!job.rates.source[0].membership.rows, "operands");
  for (int s = 0; s < 2; ++s) {
    const Strided& Z = job.rates.source[s].rows;
    const string_view name = s == 0 ? "direction1" : "direction2";
    const Strided V = job.direction[s] = call.matrices(name);
    require(!V.rows || (V.rows == Z.rows && V.cols == Z.cols), name);
    job.product[s] = call.result(s == 0 ? "gradient1" : "gradient2", {Z.rows, Z.cols});
  }
  call.finish();
  return job;
}

Factors read_factors(const abi::Frame& frame) {
  Reader call(frame);
  Factors job;
  job.batch = call.batch();
  job.precision = precision_of(frame);
  job.eps_sq = call.eps_sq();
  job.moment = job.eps_sq.pointer != nullptr;
  job.matrices = call.first();
  require(job.matrices.rows == job.matrices.cols, "rows1");

  job.values = call.result("total", {});
  job.gradient = call.result("gradient1", {job.matrices.rows, job.matrices.cols});
  call.finish();
  return job;
}

}  // namespace ctrlfast::xla
