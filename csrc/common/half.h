// 16-bit floats as storage: they are only ever read, and widened.
// The functions are static so that no copy built for one instruction set serves another.
#pragma once

#include <cstring>

#include "common/problem.h"

namespace ctrlfast {

static CF_SHARED float float_from_bits(std::uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static CF_SHARED float bf16_to_float(std::uint16_t bits) {
  return float_from_bits(std::uint32_t{bits} << 16);
}

static CF_SHARED float f16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t{bits & 0x8000u} << 16, magnitude = bits & 0x7fffu;
  if (magnitude < 0x400u) {  // Subnormal: scaling an integer is exact, even under flush-to-zero.
    const float small = static_cast<float>(magnitude) * 0x1p-24f;
    return sign ? -small : small;
  }
  const std::uint32_t rebias = magnitude >= 0x7c00u ? 255 - 31 : 127 - 15;
  return float_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
}

}  // namespace ctrlfast
