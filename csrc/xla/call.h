// Reads one of XLA's calls as a job of common/problem.h.
//
// The string attributes `operands` and `results` name the buffers in order, with a space between
// names. Buffers are in C order, and open with the batch's axes; labels and masks may leave all of
// those out.
//
//   rates    operands    rows1 eps_sq, and any of rows2 labels1 labels2 mask1 mask2 membership
//            results     total, and any of values gradient1 gradient2 gradient_membership
//            attributes  precision; classes, unless there is a membership; families, which holds
//                        constant, per_source, per_pair and alpha_scale for each of the five; and
//                        perhaps normalize, which is 0 or 1
//   hessian_products
//            operands    those of rates but for membership, and any of direction1 direction2
//            results     any of gradient1 gradient2, which are the products
//            attributes  those of rates
//   factors  operands    rows1, which holds the matrices, and eps_sq if they are moments
//            results     total, and perhaps gradient1
//            attributes  precision
//
// Each may have an operand named ballast, which is not read.
//
// Exported programs and JAX's cache hold such calls. So this form may gain optional operands and
// results, which an older handler refuses. Any other change needs a new target name in
// ctrlfast/_rates/jax/ffi.py: an older handler would ignore a new attribute.
#pragma once

#include "common/problem.h"
#include "xla/abi.h"

namespace ctrlfast::xla {

// Each throws std::invalid_argument for a call of another form.
Rates read_rates(const abi::Frame& frame);
HessianProducts read_hessian_products(const abi::Frame& frame);
Factors read_factors(const abi::Frame& frame);

}  // namespace ctrlfast::xla
