#include "dispatch.h"

#include <vector>

#ifdef WT_X86
#include <cpuid.h>
#endif

namespace wt {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
}
namespace avx512_bf16 {
extern const Kernels kernels;
}

namespace {

#ifdef WT_X86
// __builtin_cpu_supports also asks whether the system saves the registers, but older compilers
// do not know these two features.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

bool has_bf16() {
#ifdef WT_EMULATE_BF16
  return true;
#else
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16);
#endif
}
#endif

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found{&portable::kernels};
#ifdef WT_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    found.push_back(&avx2::kernels);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
      found.push_back(&avx512_vnni::kernels);
      if (has_bf16()) found.push_back(&avx512_bf16::kernels);
    }
  }
#endif
  found.push_back(nullptr);
  return found;
}

}  // namespace

const Kernels* const* supported_kernels() {
  static const std::vector<const Kernels*> found = detect();
  return found.data();
}

}  // namespace wt
