// Groups as a kernel parameter, with their units of work numbered one after another.
#pragma once

#include "common/error.h"
#include "params.h"

namespace nvfp4 {

template <class Group>
struct GroupList {
  int count = 0;
  int ends[kMaxGroups];
  Group groups[kMaxGroups];

  void add(const Group& group, int64_t units) {
    require(count < kMaxGroups && size() + units <= 1 << 30, "too many groups for one launch");
    ends[count] = size() + units;
    groups[count++] = group;
  }

  __host__ __device__ int size() const { return count == 0 ? 0 : ends[count - 1]; }

  // The group that holds a unit, and the unit's number within it.
  __host__ __device__ const Group& find(int& unit) const {
    int index = 0;
    while (unit >= ends[index]) ++index;
    unit -= index == 0 ? 0 : ends[index - 1];
    return groups[index];
  }
};

}  // namespace nvfp4
