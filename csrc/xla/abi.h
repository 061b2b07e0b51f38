// The part of XLA's C interface for foreign functions that the handlers use, at version 0.3.
//
// It is declared here so that a build needs no jaxlib. Later versions only append fields.
// tests/rates/xla/against_jaxlib.cpp checks every offset, size and number against jaxlib's own
// header. Each struct opens with the bytes that its sender knows of, and a chain of extensions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ctrlfast::xla::abi {

constexpr int kMajorVersion = 0, kMinorVersion = 3;

struct Error;
struct Context;

enum class ErrorCode : int { invalid_argument = 3, resource_exhausted = 8, internal = 13 };
enum class Type : int { boolean = 1, i32 = 4, i64 = 5, f16 = 10, f32 = 11, f64 = 12, bf16 = 16 };
enum class AttributeKind : int { array = 1, scalar = 3, string = 4 };
enum class ExtensionKind : int { metadata = 1 };

struct Extension {
  std::size_t bytes;
  ExtensionKind kind;
  Extension* next;
};

struct Version {
  std::size_t bytes;
  Extension* extensions;
  int major, minor;
};

struct Metadata {
  std::size_t bytes;
  Version version;
  std::uint32_t traits;
  std::int64_t state_type;
};

// A call that carries this asks about the handler, and runs nothing.
struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Buffer {
  std::size_t bytes;
  Extension* extensions;
  Type type;
  void* data;
  std::int64_t rank;
  std::int64_t* shape;
};

// A call's operands, or its results.
struct Buffers {
  std::size_t bytes;
  Extension* extensions;
  std::int64_t count;
  int* kinds;
  Buffer** buffers;
};

struct String {
  const char* data;
  std::size_t size;
};

struct Scalar {
  Type type;
  void* data;
};

struct Array {
  Type type;
  std::size_t size;
  void* data;
};

struct Attributes {
  std::size_t bytes;
  Extension* extensions;
  std::int64_t count;
  AttributeKind* kinds;
  String** names;
  void** values;
};

struct NewError {
  std::size_t bytes;
  Extension* extensions;
  const char* message;
  ErrorCode code;
};

struct StreamQuery {
  std::size_t bytes;
  Extension* extensions;
  Context* context;
  void* stream;
};

struct DeviceQuery {
  std::size_t bytes;
  Extension* extensions;
  Context* context;
  std::int32_t device;
};

struct Allocation {
  std::size_t bytes;
  Extension* extensions;
  Context* context;
  std::size_t size, alignment;
  void* data;
};

struct Release {
  std::size_t bytes;
  Extension* extensions;
  Context* context;
  std::size_t size;
  void* data;
};

struct Api {
  std::size_t bytes;
  Extension* extensions;
  Version version;
  const void* unused0;
  Error* (*new_error)(NewError*);
  const void* unused1[3];
  Error* (*stream)(StreamQuery*);
  const void* unused2[4];
  Error* (*allocate)(Allocation*);
  Error* (*release)(Release*);
  const void* unused3[6];
  Error* (*device)(DeviceQuery*);
};

struct Frame {
  std::size_t bytes;
  Extension* extensions;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands, results;
  Attributes attributes;
};

}  // namespace ctrlfast::xla::abi
