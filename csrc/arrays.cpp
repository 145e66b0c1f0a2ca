#include "arrays.h"

#include <algorithm>
#include <stdexcept>

namespace kme {
namespace {

// How a DLPack tensor begins.
struct DLTensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};
constexpr int kCpuDevice = 1, kFloatCode = 2;

template <class T>
py::array contiguous(py::handle given) {
  using Exact = py::array_t<T, py::array::c_style | py::array::forcecast>;
  return py::isinstance<Exact>(given) ? py::reinterpret_borrow<Exact>(given)
                                      : Exact(py::reinterpret_borrow<py::object>(given));
}

Array described(const py::array& array, std::int64_t batch) {
  const bool batched = batch != kUnbatched;
  const py::ssize_t axes = array.ndim() - batched;
  if (axes < 0 || axes > 2 || (batched && array.shape(0) != batch && array.shape(0) != 1))
    throw std::invalid_argument("An operand has the wrong number of axes, or of problems in its batch.");
  const std::int64_t rows = axes > 1 ? array.shape(batched) : 1, width = axes > 0 ? array.shape(array.ndim() - 1) : 1;
  const bool shared = batched && array.shape(0) == 1;
  return {reinterpret_cast<std::uintptr_t>(array.data()), shared ? 0 : rows * width, rows, width};
}

}  // namespace

py::array view_of(const py::capsule& capsule) {
  const auto* tensor = static_cast<const DLTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw py::error_already_set();
  if (tensor->device_type != kCpuDevice || tensor->code != kFloatCode || (tensor->bits != 32 && tensor->bits != 64))
    throw std::invalid_argument("The core reads float32 and float64 tensors on the CPU only.");
  std::vector<py::ssize_t> shape(tensor->shape, tensor->shape + tensor->ndim), strides;
  for (int axis = 0; tensor->strides && axis < tensor->ndim; ++axis)
    strides.push_back(tensor->strides[axis] * (tensor->bits / 8));
  if (!tensor->data && std::find(shape.begin(), shape.end(), 0) == shape.end())
    throw std::invalid_argument("A tensor has no memory: its storage was freed.");
  return py::array(tensor->bits == 64 ? py::dtype::of<double>() : py::dtype::of<float>(), std::move(shape),
                   std::move(strides), static_cast<const char*>(tensor->data) + tensor->byte_offset, capsule);
}

Array Arrays::read(py::handle given, bool is_double) {
  return described(inputs_.emplace_back(is_double ? contiguous<double>(given) : contiguous<float>(given)), batch_);
}

Array Arrays::read_indices(py::handle given, std::int64_t length) {
  const py::array& array = inputs_.emplace_back(contiguous<std::int64_t>(given));
  const auto* first = static_cast<const std::uint64_t*>(array.data());
  if (std::any_of(first, first + array.size(), [=](std::uint64_t index) { return index >= std::uint64_t(length); }))
    throw std::invalid_argument("An index is out of range.");
  return described(array, batch_);
}

Array Arrays::make(std::vector<py::ssize_t> shape, const py::dtype& dtype) {
  if (batch_ != kUnbatched) shape.insert(shape.begin(), batch_);
  const py::array result(dtype, std::move(shape));
  results.append(result);
  return described(result, batch_);
}

std::vector<py::ssize_t> Arrays::shape_of(std::size_t input) const {
  const py::array& array = inputs_.at(input);
  return {array.shape() + (batch_ != kUnbatched), array.shape() + array.ndim()};
}

}  // namespace kme
