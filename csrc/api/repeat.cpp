// Repeats the allocations and launches of a call that nvfp4_gemv/core/repeat.py has recorded.
//
// A plan calls its operators without torch's dispatcher. So this file is in both libraries, and
// each keeps the plans for its own operators.
#include <memory>
#include <mutex>
#include <unordered_map>

#include "api/operators.h"

namespace nvfp4::api {
namespace {

constexpr size_t kMostPlans = 16384;

// Each takes one number. Tensors are numbered as they come to be, from the inputs on.
enum Instruction : int64_t {
  kEmpty,   // a new tensor, with that layout
  kOffset,  // sets how many elements into its base the next view starts
  kLayout,  // sets the next view's layout
  kView,    // a new view of that tensor
  kCall,    // of that operator, with the next arguments
  kResult,  // that tensor is returned
};

struct Layout {
  std::vector<int64_t> sizes, strides;
  int32_t dtype, device_type, device;

  explicit Layout(const Tensor& x)
      : sizes(x.sizes().vec()), strides(x.strides().vec()), device(x.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x.get(), &dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(x.get(), &device_type));
  }

  Tensor empty() const {
    AtenTensorHandle made;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                    dtype, device_type, device, &made));
    return Tensor(made);
  }

  Tensor view(const Tensor& base, int64_t offset) const {
    AtenTensorHandle made;
    TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(base.get(), sizes.size(), sizes.data(),
                                                          strides.data(), offset, &made));
    return Tensor(made);
  }
};

struct Plan {
  std::vector<int64_t> program;
  std::vector<Layout> layouts;
  std::vector<PlannedCall> operators;
  std::vector<StableIValue> arguments;  // of one call after another

  Tensors run(NumberedTensors tensors) const {
    Tensors results;
    tensors.reserve(tensors.size() + layouts.size());
    Stack stack{arguments.data(), &tensors};
    int64_t offset = 0, layout = 0;
    for (size_t i = 0; i + 1 < program.size(); i += 2) {
      const int64_t number = program[i + 1];
      const auto tensor = [&]() -> const Tensor& { return tensors.at(number).value(); };
      // clang-format off
      switch (program[i]) {
        case kEmpty: tensors.push_back(layouts.at(number).empty()); break;
        case kOffset: offset = number; break;
        case kLayout: layout = number; break;
        case kView: tensors.push_back(layouts.at(layout).view(tensor(), offset)); break;
        case kCall: operators.at(number)(stack); break;
        case kResult: results.push_back(tensor()); break;
      }
      // clang-format on
    }
    return results;
  }
};

// A plan's inputs may require gradients, which Python would have detached.
struct NoGrad {
  const bool was_on = aoti_torch_grad_mode_is_enabled();
  NoGrad() { aoti_torch_grad_mode_set_enabled(false); }
  ~NoGrad() { aoti_torch_grad_mode_set_enabled(was_on); }
};

Tensor multiply(Tensor first, Tensor second) {
  const NoGrad guard;
  StableIValue values[] = {torch::stable::detail::from(first), torch::stable::detail::from(second)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mul", "Tensor", values, TORCH_ABI_VERSION));
  return Stack{values}.take<Tensor>();
}

// It is filled while the library loads.
auto& offered_operators() {
  static std::unordered_map<std::string, PlannedCall> operators{{"mul", call_from_plan<multiply>}};
  return operators;
}

// All that Python's checks and choices read of the tensors.
std::string key_of(int64_t call, const NumberedTensors& inputs) {
  std::string key;
  key.reserve(96 * inputs.size());
  const auto add = [&](const auto* values, size_t count) {
    key.append(reinterpret_cast<const char*>(values), count * sizeof *values);
  };
  add(&call, 1);
  for (const MaybeTensor& x : inputs) {
    int32_t facts[5] = {-1};
    if (x) {
      facts[0] = x->dim(), facts[1] = x->get_device_index();
      facts[2] = reinterpret_cast<uintptr_t>(x->const_data_ptr()) % 16;
      TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(x->get(), &facts[3]));
      TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(x->get(), &facts[4]));
    }
    add(facts, 5);
    if (facts[0] > 0) add(x->sizes().data(), facts[0]), add(x->strides().data(), facts[0]);
  }
  return key;
}

struct Seen {
  int times = 0;  // that it was asked whether to record
  std::shared_ptr<const Plan> plan;
};

std::mutex mutex;
std::unordered_map<std::string, Seen> seen;

// Returns nothing if there is no plan.
Tensors repeat(int64_t call, NumberedTensors inputs) {
  const std::string key = key_of(call, inputs);
  std::shared_ptr<const Plan> plan;
  {
    const std::lock_guard lock(mutex);
    if (const auto found = seen.find(key); found != seen.end()) plan = found->second.plan;
  }
  return plan ? plan->run(std::move(inputs)) : Tensors();
}

// A call is recorded when it comes a second time. Many never do, and recording is slow.
bool is_time_to_record(int64_t call, NumberedTensors inputs) {
  const std::lock_guard lock(mutex);
  if (seen.size() >= kMostPlans) seen.clear();
  int& times = seen[key_of(call, inputs)].times;
  return (times = std::min(times + 1, 3)) == 2;
}

// A call stays in Python if one of its operators is not this library's.
void keep_plan(int64_t call, NumberedTensors inputs, std::vector<int64_t> program, Tensors layouts,
               std::vector<std::string> names, std::vector<int64_t> arguments) {
  Plan plan{program, std::vector<Layout>(layouts.begin(), layouts.end())};
  plan.arguments.assign(arguments.begin(), arguments.end());
  for (const std::string& name : names) {
    if (!offered_operators().count(name)) return;
    plan.operators.push_back(offered_operators().at(name));
  }
  const std::lock_guard lock(mutex);
  seen[key_of(call, inputs)].plan = std::make_shared<const Plan>(std::move(plan));
}

template <class Library>
void implement_plans(Library& library) {
  library.impl("repeat", boxed<repeat>);
  library.impl("is_time_to_record", boxed<is_time_to_record>);
  library.impl("keep_plan", boxed<keep_plan>);
}

}  // namespace

void offer_to_plans(const std::string& name, PlannedCall call) { offered_operators()[name] = call; }

#ifdef NVFP4_ARCHITECTURES  // the CUDA library
STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CUDA, m) { implement_plans(m); }
#else  // the CPU's library, which every build has
STABLE_TORCH_LIBRARY_FRAGMENT(nvfp4_gemv, m) {
  m.def("repeat(int call, Tensor?[] inputs) -> Tensor[]");
  m.def("is_time_to_record(int call, Tensor?[] inputs) -> bool");
  m.def(
      "keep_plan(int call, Tensor?[] inputs, int[] program, Tensor[] layouts, str[] names, "
      "int[] arguments) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(nvfp4_gemv, CompositeExplicitAutograd, m) { implement_plans(m); }
#endif

}  // namespace nvfp4::api
