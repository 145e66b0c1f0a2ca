// SSE2 on x86-64, NEON on Arm.
#define KME_TARGET baseline_target
#define KME_VECTOR_BYTES 16
#if defined(__x86_64__)
#define KME_X86(name) _mm_##name
#endif
#include "target-inl.h"
