// One kernel serves as arithmetic, as a memory stream and as every intensity between.
//
// It loads pairs (x, y), turns each around an ellipse STEPS times, and stores them. Turning neither
// converges nor overflows, so the bits keep toggling as in real work, and where a pair ends up is known
// in closed form and depends on every step. With no steps it is a copy.
//
// Compile with -DREAL=float|double|HalfPair and -DSTEPS=N.

// Two 16-bit floats. PTX spares us cuda_fp16.h, which a machine with no CUDA toolkit lacks.
typedef unsigned int HalfPair;

__device__ inline float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }

__device__ inline double multiply_add(double a, double b, double c) { return fma(a, b, c); }

__device__ inline HalfPair multiply_add(HalfPair a, HalfPair b, HalfPair c) {
    HalfPair result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// The widest load and store that a thread can make.
constexpr int LANES = 16 / sizeof(REAL);
struct alignas(16) Pack {
    REAL lane[LANES];
};

// Each array holds a pack of x for every thread, then a pack of y for every thread.
extern "C" __global__ void turn(const Pack* __restrict__ source, Pack* __restrict__ target, REAL back, REAL forth) {
    const unsigned threads = gridDim.x * blockDim.x;
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    Pack x = source[thread];
    Pack y = source[threads + thread];
    // Unrolled until the loop's own instructions take about 1% of the issue slots.
#pragma unroll 32
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int i = 0; i < LANES; ++i) x.lane[i] = multiply_add(y.lane[i], back, x.lane[i]);
#pragma unroll
        for (int i = 0; i < LANES; ++i) y.lane[i] = multiply_add(x.lane[i], forth, y.lane[i]);
    }
    target[thread] = x;
    target[threads + thread] = y;
}
