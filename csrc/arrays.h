// Python's arrays as the core's. Whatever passes here is contiguous, of the dtype that is read, and stays alive.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

#include "problem.h"

namespace kme {

namespace py = pybind11;

constexpr std::int64_t kUnbatched = -1;

// The memory of a float32 or float64 tensor, given as a DLPack capsule. Tensor.numpy() would do, but it forbids
// resizing that tensor ever after.
py::array view_of(const py::capsule& tensor);

inline py::dtype real(bool is_double) { return is_double ? py::dtype::of<double>() : py::dtype::of<float>(); }

// The arrays of one call. With a batch, each has a leading axis of that length, or of length 1 if it is shared.
class Arrays {
 public:
  explicit Arrays(std::int64_t batch) : batch_(batch) {}

  // Scalars and vectors count as one row.
  Array read(py::handle given, bool is_double);
  // Int64 positions in a row of that length.
  Array read_indices(py::handle given, std::int64_t length);
  // A new result. Its `shape` leaves the batch axis out.
  Array make(std::vector<py::ssize_t> shape, const py::dtype& dtype);
  std::vector<py::ssize_t> shape_of(std::size_t input) const;

  py::list results;

 private:
  std::int64_t batch_;
  std::vector<py::array> inputs_;
};

}  // namespace kme
