// Which kernel a convolution took on the CPU, for the tests and for fitting the costs.
#pragma once

#include <array>

namespace oslo {

enum class CpuKernel { direct, thin, winograd };

using StepCounts = std::array<double, 7>;  // cpu/conv/choice.h says of what

struct CpuChoice {
  CpuKernel kernel;
  bool paired;  // it multiplies bfloat16 in pairs
  StepCounts steps;
  double cycles;
};

inline thread_local CpuChoice last_cpu_choice{};

}  // namespace oslo
