// The functions that XLA calls. ctrlfast/_rates/jax/ffi.py finds them by name and registers them.
#include <cfenv>
#include <new>
#include <stdexcept>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "xla/call.h"

namespace ctrlfast::xla {
namespace {

// An error that XLA gave, on its way back to XLA.
struct Refused {
  abi::Error* error;
};

void check(abi::Error* error) {
  if (error) throw Refused{error};
}

// XLA flushes denormals to zero, and a pool thread that started here would do so for good.
class DefaultRounding {
 public:
#ifdef __x86_64__
  // <cfenv> would also save the x87 unit, which takes as long as a tiny job.
  DefaultRounding() : outer_(_mm_getcsr()) {
    _mm_setcsr(_MM_MASK_MASK | (outer_ & _MM_EXCEPT_MASK));
  }
  ~DefaultRounding() { _mm_setcsr(outer_); }

 private:
  unsigned outer_;
#else
  DefaultRounding() {
    std::fegetenv(&outer_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&outer_); }

 private:
  std::fenv_t outer_;
#endif
};

template <class Job>
void on_cpu(const Job& job, const abi::Frame&) {
  const DefaultRounding rounding;
  cpu::run(job);
}

// Device memory from XLA's allocator. That is ordered by stream, so the block may go back as soon
// as the job is enqueued. Sizing it at run time keeps a compiled program free of the kernels'
// plans.
class Borrowed {
 public:
  Borrowed(const abi::Frame& frame, std::size_t bytes)
      : api_(*frame.api), block_{sizeof block_, {}, frame.context, bytes + kAlignment, 1, {}} {
    check(api_.allocate(&block_));
  }

  // XLA promises 16 bytes of alignment at most.
  void* aligned() const {
    const auto address = reinterpret_cast<std::uintptr_t>(block_.data);
    return static_cast<char*>(block_.data) + -address % kAlignment;
  }

  ~Borrowed() {
    abi::Release release{sizeof release, {}, block_.context, block_.size, block_.data};
    api_.release(&release);
  }

 private:
  static constexpr std::size_t kAlignment = 256;
  const abi::Api& api_;
  abi::Allocation block_;
};

template <class Job>
void on_cuda(const Job& job, const abi::Frame& frame) {
  abi::DeviceQuery device{sizeof device, {}, frame.context, {}};
  abi::StreamQuery stream{sizeof stream, {}, frame.context, {}};
  check(frame.api->device(&device));
  check(frame.api->stream(&stream));
  // A job runs once it is offered enough, and another thread may change the settings in between.
  std::size_t offered = 0, needed = cuda::run(job, {device.device, stream.stream, nullptr, 0});
  while (needed > offered) {
    const Borrowed workspace(frame, offered = needed);
    needed = cuda::run(job, {device.device, stream.stream, workspace.aligned(), offered});
  }
}

// No trait is claimed: a CUDA graph would outlive the borrowed workspace.
void describe(abi::Metadata& metadata) {
  metadata.version = {sizeof(abi::Version), {}, abi::kMajorVersion, abi::kMinorVersion};
  metadata.traits = 0;
  metadata.state_type = 0;
}

template <class Job>
Index entries(const Job& job) {
  return job.batch.size;
}
Index entries(const HessianProducts& job) { return job.rates.batch.size; }

template <class Job>
abi::Error* handle(const abi::Frame& frame, Job (*read)(const abi::Frame&),
                   void (*run)(const Job&, const abi::Frame&)) noexcept {
  if (frame.extensions && frame.extensions->kind == abi::ExtensionKind::metadata) {
    describe(*reinterpret_cast<abi::MetadataExtension*>(frame.extensions)->metadata);
    return nullptr;
  }
  const auto fail = [&](abi::ErrorCode code, const char* message) {
    abi::NewError error{sizeof error, {}, message, code};
    return frame.api->new_error(&error);
  };
  try {
    const Job job = read(frame);
    if (entries(job)) run(job, frame);
    return nullptr;
  } catch (const Refused& refused) {
    return refused.error;
  } catch (const std::invalid_argument& error) {
    return fail(abi::ErrorCode::invalid_argument, error.what());
  } catch (const std::bad_alloc&) {
    return fail(abi::ErrorCode::resource_exhausted, "ctrlfast's kernels ran out of memory");
  } catch (const std::exception& error) {
    return fail(abi::ErrorCode::internal, error.what());
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

abi::Error* ctrlfast_rates_cpu(abi::Frame* frame) { return handle(*frame, read_rates, on_cpu); }
abi::Error* ctrlfast_rates_cuda(abi::Frame* frame) { return handle(*frame, read_rates, on_cuda); }
abi::Error* ctrlfast_hessian_products_cpu(abi::Frame* frame) {
  return handle(*frame, read_hessian_products, on_cpu);
}
abi::Error* ctrlfast_hessian_products_cuda(abi::Frame* frame) {
  return handle(*frame, read_hessian_products, on_cuda);
}
abi::Error* ctrlfast_factors_cpu(abi::Frame* frame) { return handle(*frame, read_factors, on_cpu); }
abi::Error* ctrlfast_factors_cuda(abi::Frame* frame) {
  return handle(*frame, read_factors, on_cuda);
}
}
#pragma GCC visibility pop

}  // namespace ctrlfast::xla
