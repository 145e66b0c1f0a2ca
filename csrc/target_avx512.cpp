#if defined(__x86_64__)
#define KME_TARGET avx512_target
#define KME_VECTOR_BYTES 64
#define KME_X86(name) _mm512_##name
#define KME_FEATURES \
  "avx2,fma,avx512f,avx512dq,avx512vl,avx512bw,avx512bf16"  // the last only by intrinsics, after a check
#include "target-inl.h"
#endif
