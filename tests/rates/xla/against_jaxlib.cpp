// Compiled against jaxlib's own header, by test_handlers.py. It holds csrc/xla/abi.h to that
// header, and lets XLA's CPU runtime call a CUDA handler by supplying a device's part of the
// interface.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "xla/abi.h"
#include "xla/ffi/api/c_api.h"

namespace ours = ctrlfast::xla::abi;

#define FIELD(Ours, our_field, Theirs, their_field)                                           \
  static_assert(offsetof(ours::Ours, our_field) == offsetof(XLA_FFI_##Theirs, their_field) && \
                sizeof(ours::Ours::our_field) == sizeof(XLA_FFI_##Theirs::their_field))
#define HEAD(Ours, Theirs)                 \
  FIELD(Ours, bytes, Theirs, struct_size); \
  FIELD(Ours, extensions, Theirs, extension_start)
// XLA refuses a struct that is shorter than it expects.
#define SENT(Ours, Theirs) \
  HEAD(Ours, Theirs);      \
  static_assert(sizeof(ours::Ours) >= XLA_FFI_##Theirs##_STRUCT_SIZE)
#define VALUE(our_value, their_value) static_assert(int(ours::our_value) == XLA_FFI_##their_value)

static_assert(ours::kMajorVersion == XLA_FFI_API_MAJOR && ours::kMinorVersion <= XLA_FFI_API_MINOR);

VALUE(ErrorCode::invalid_argument, Error_Code_INVALID_ARGUMENT);
VALUE(ErrorCode::resource_exhausted, Error_Code_RESOURCE_EXHAUSTED);
VALUE(ErrorCode::internal, Error_Code_INTERNAL);
VALUE(Type::boolean, DataType_PRED);
VALUE(Type::i32, DataType_S32);
VALUE(Type::i64, DataType_S64);
VALUE(Type::f16, DataType_F16);
VALUE(Type::bf16, DataType_BF16);
VALUE(Type::f32, DataType_F32);
VALUE(Type::f64, DataType_F64);
VALUE(AttributeKind::array, AttrType_ARRAY);
VALUE(AttributeKind::scalar, AttrType_SCALAR);
VALUE(AttributeKind::string, AttrType_STRING);
VALUE(ExtensionKind::metadata, Extension_Metadata);
static_assert(sizeof(ours::AttributeKind) == sizeof(XLA_FFI_AttrType));

// Its name differs between versions.
using XLA_FFI_Link = decltype(XLA_FFI_Metadata_Extension::extension_base);
FIELD(Extension, bytes, Link, struct_size);
FIELD(Extension, kind, Link, type);
FIELD(Extension, next, Link, next);
FIELD(MetadataExtension, base, Metadata_Extension, extension_base);
FIELD(MetadataExtension, metadata, Metadata_Extension, metadata);
FIELD(Metadata, bytes, Metadata, struct_size);
FIELD(Metadata, version, Metadata, api_version);
FIELD(Metadata, traits, Metadata, traits);
FIELD(Metadata, state_type, Metadata, state_type_id);
SENT(Version, Api_Version);
FIELD(Version, major, Api_Version, major_version);
FIELD(Version, minor, Api_Version, minor_version);

HEAD(Buffer, Buffer);
FIELD(Buffer, type, Buffer, dtype);
FIELD(Buffer, data, Buffer, data);
FIELD(Buffer, rank, Buffer, rank);
FIELD(Buffer, shape, Buffer, dims);
HEAD(Buffers, Args);
FIELD(Buffers, count, Args, size);
FIELD(Buffers, kinds, Args, types);
FIELD(Buffers, buffers, Args, args);
HEAD(Buffers, Rets);
FIELD(Buffers, count, Rets, size);
FIELD(Buffers, kinds, Rets, types);
FIELD(Buffers, buffers, Rets, rets);

FIELD(String, data, ByteSpan, ptr);
FIELD(String, size, ByteSpan, len);
FIELD(Scalar, type, Scalar, dtype);
FIELD(Scalar, data, Scalar, value);
FIELD(Array, type, Array, dtype);
FIELD(Array, size, Array, size);
FIELD(Array, data, Array, data);
HEAD(Attributes, Attrs);
FIELD(Attributes, count, Attrs, size);
FIELD(Attributes, kinds, Attrs, types);
FIELD(Attributes, names, Attrs, names);
FIELD(Attributes, values, Attrs, attrs);

SENT(NewError, Error_Create_Args);
FIELD(NewError, message, Error_Create_Args, message);
FIELD(NewError, code, Error_Create_Args, errc);
SENT(StreamQuery, Stream_Get_Args);
FIELD(StreamQuery, context, Stream_Get_Args, ctx);
FIELD(StreamQuery, stream, Stream_Get_Args, stream);
SENT(DeviceQuery, DeviceOrdinal_Get_Args);
FIELD(DeviceQuery, context, DeviceOrdinal_Get_Args, ctx);
FIELD(DeviceQuery, device, DeviceOrdinal_Get_Args, device_ordinal);
SENT(Allocation, DeviceMemory_Allocate_Args);
FIELD(Allocation, context, DeviceMemory_Allocate_Args, ctx);
FIELD(Allocation, size, DeviceMemory_Allocate_Args, size);
FIELD(Allocation, alignment, DeviceMemory_Allocate_Args, alignment);
FIELD(Allocation, data, DeviceMemory_Allocate_Args, data);
SENT(Release, DeviceMemory_Free_Args);
FIELD(Release, context, DeviceMemory_Free_Args, ctx);
FIELD(Release, size, DeviceMemory_Free_Args, size);
FIELD(Release, data, DeviceMemory_Free_Args, data);

HEAD(Api, Api);
FIELD(Api, version, Api, api_version);
FIELD(Api, new_error, Api, XLA_FFI_Error_Create);
FIELD(Api, stream, Api, XLA_FFI_Stream_Get);
FIELD(Api, allocate, Api, XLA_FFI_DeviceMemory_Allocate);
FIELD(Api, release, Api, XLA_FFI_DeviceMemory_Free);
FIELD(Api, device, Api, XLA_FFI_DeviceOrdinal_Get);
HEAD(Frame, CallFrame);
FIELD(Frame, api, CallFrame, api);
FIELD(Frame, context, CallFrame, ctx);
FIELD(Frame, stage, CallFrame, stage);
FIELD(Frame, operands, CallFrame, args);
FIELD(Frame, results, CallFrame, rets);
FIELD(Frame, attributes, CallFrame, attrs);

extern "C" {

// The test sets the first six, and reads the rest.
XLA_FFI_Handler *rates_handler, *factors_handler, *hessian_products_handler;
void* stream;
int device, out_of_memory;
int blocks_lent, blocks_returned;
}

namespace {

constexpr std::size_t kMargin = 256;
const XLA_FFI_Api* real_api;
std::size_t lent_bytes;

// As XLA's: it refuses to promise more than 16 bytes of alignment. The block gives no more than
// that, and is all NaN, as are its margins.
XLA_FFI_Error* allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  if (out_of_memory || args->alignment == 0 || args->alignment > 16) {
    XLA_FFI_Error_Create_Args error{sizeof error, nullptr, "no device memory",
                                    XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
    return real_api->XLA_FFI_Error_Create(&error);
  }
  const std::size_t bytes = (args->size / kMargin + 3) * kMargin;
  args->data =
      static_cast<char*>(std::memset(std::aligned_alloc(kMargin, bytes), 0xFF, bytes)) + 16;
  lent_bytes = args->size;
  ++blocks_lent;
  return nullptr;
}

XLA_FFI_Error* release(XLA_FFI_DeviceMemory_Free_Args* args) {
  auto* start = static_cast<unsigned char*>(args->data);
  const auto untouched = [](unsigned char byte) { return byte == 0xFF; };
  blocks_returned += args->size == lent_bytes && std::all_of(start - 16, start, untouched) &&
                     std::all_of(start + lent_bytes, start + lent_bytes + kMargin, untouched);
  std::free(start - 16);
  return nullptr;
}

XLA_FFI_Error* as_device(XLA_FFI_Handler* handler, XLA_FFI_CallFrame frame) {
  real_api = frame.api;
  XLA_FFI_Api api = *real_api;
  api.XLA_FFI_DeviceMemory_Allocate = allocate;
  api.XLA_FFI_DeviceMemory_Free = release;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* args) -> XLA_FFI_Error* {
    args->device_ordinal = device;
    return nullptr;
  };
  frame.api = &api;
  return handler(&frame);
}

}  // namespace

extern "C" XLA_FFI_Error* rates(XLA_FFI_CallFrame* frame) {
  return as_device(rates_handler, *frame);
}
extern "C" XLA_FFI_Error* factors(XLA_FFI_CallFrame* frame) {
  return as_device(factors_handler, *frame);
}
extern "C" XLA_FFI_Error* hessian_products(XLA_FFI_CallFrame* frame) {
  return as_device(hessian_products_handler, *frame);
}
