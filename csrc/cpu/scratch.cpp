#include "cpu/scratch.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "cpu/tuning.h"

namespace ctrlfast::cpu {
namespace {

constexpr std::size_t kSmallestBlock = 1 << 20;

struct Block {
  std::unique_ptr<char, decltype(&std::free)> data{nullptr, &std::free};
  std::size_t bytes = 0;
};

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (!data || bytes < kHugePagesFromBytes) return;
  // It is only advice, and changes no contents. A refusal costs nothing but the speed.
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(data) - before, before + bytes, MADV_HUGEPAGE);
#endif
}

struct Scratch::Stack {
  std::vector<Block> blocks;
  std::size_t block = 0, used = 0, held = 0;
  int depth = 0;

  static Stack& of_this_thread() {
    thread_local Stack stack;
    return stack;
  }
};

Scratch::Scratch() : stack_(Stack::of_this_thread()), block_(stack_.block), used_(stack_.used) {
  ++stack_.depth;
}

Scratch::~Scratch() {
  stack_.block = block_;
  stack_.used = used_;
  if (--stack_.depth > 0) return;
  for (; stack_.held > kKeptScratchBytes; stack_.blocks.pop_back()) {
    stack_.held -= stack_.blocks.back().bytes;
  }
}

void* Scratch::take_bytes(std::size_t bytes) {
  Stack& s = stack_;
  if (s.used > 0 && s.used + bytes > s.blocks[s.block].bytes) {
    ++s.block;
    s.used = 0;
  }
  if (s.block == s.blocks.size()) s.blocks.emplace_back();
  Block& block = s.blocks[s.block];
  if (block.bytes < bytes) {
    s.held -= block.bytes;
    block = {};
    const std::size_t size = std::max(bytes, kSmallestBlock);
    block.data.reset(static_cast<char*>(std::aligned_alloc(64, size)));
    if (!block.data) throw std::bad_alloc();
    ask_for_huge_pages(block.data.get(), size);
    block.bytes = size;
    s.held += size;
  }
  s.used += bytes;
  return block.data.get() + (s.used - bytes);
}

}  // namespace ctrlfast::cpu
