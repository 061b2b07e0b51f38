// Reads one of XLA's calls as a job of common/problem.h.
//
// The string attributes `operands` and `results` name the buffers in order, with a space between
// names. Buffers are in C order, and open with the batch's axes; labels may leave all of those out.
//
//   rates    operands    rows1 eps_sq, and any of rows2 labels1 labels2 membership
//            results     total, and any of values gradient1 gradient2 gradient_membership
//            attributes  precision; classes, unless there is a membership; and families, which
//                        holds constant, per_source, per_pair and alpha_scale for each of the five
//   factors  operands    rows1, which holds the matrices, and eps_sq if they are moments
//            results     total, and perhaps gradient1
//            attributes  precision
//
// Either may have an operand named ballast, which is not read.
//
// Exported programs and JAX's cache hold such calls. So this form may gain optional parts, and any
// other change needs new target names in ctrlfast/_rates/jax/ffi.py.
#pragma once

#include "common/problem.h"
#include "xla/abi.h"

namespace ctrlfast::xla {

// Each throws std::invalid_argument for a call of another form.
Rates read_rates(const abi::Frame& frame);
Factors read_factors(const abi::Frame& frame);

}  // namespace ctrlfast::xla
