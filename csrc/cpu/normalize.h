// Normalised rows are never stored. Their inverse norms are found once, and applied whenever rows
// are copied into a panel. A finished gradient is then taken back to the raw rows, in place.
#pragma once

#include "cpu/plan.h"
#include "cpu/pool.h"

namespace ctrlfast::cpu {

// Sets inverses[i] to 1/max(‖zᵢ‖, kLeastNorm) for each row i that `rows` picks.
void find_inverse_norms(const Rows& rows, Index d, double* inverses, int threads);

// Turns these rows of `gradient` from gᵢ, at the unit rows, into (gᵢ − (uᵢ·gᵢ)uᵢ)/rᵢ. It does
// nothing for rows that are not normalised, or for an absent output.
void project(const Rows& rows, Index d, const Output& gradient, int threads);

// Runs body(some of the rows) on blocks that fit the cache, over the threads that this is worth.
template <class Body>
void for_each_block(const Rows& rows, Index d, int threads, const Body& body) {
  const Index in_l1 = kBlockElements / d / kBlockRows * kBlockRows;
  const Index fewest = std::clamp<Index>(kPanelBytes / (d * sizeof(double)), 1, kBlockRows);
  const Index step = std::clamp(in_l1, fewest, kShortestPanel);
  share_out((rows.count + step - 1) / step, threads,
            [&](Index) { return kWorkPerElement * step * d; },
            [&](Index i, int) {
              note_work(kWorkPerElement * step * d);
              body(slice(rows, i * step, std::min(step, rows.count - i * step)));
            });
}

}  // namespace ctrlfast::cpu
