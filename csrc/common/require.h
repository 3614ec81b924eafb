#pragma once

#include <stdexcept>

namespace nvfp4 {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace nvfp4
