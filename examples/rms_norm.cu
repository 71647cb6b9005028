// RMS norm of each row, by one block. THREADS and WIDTH come from the config, and SCALAR from the dtype.
#include <cuda_bf16.h>

// So many elements are moved by one instruction.
struct alignas(sizeof(SCALAR) * WIDTH) Pack {
  SCALAR items[WIDTH];
};

__device__ float sum_over_block(float value) {
  __shared__ float of_warp[THREADS / 32];
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(0xffffffff, value, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < THREADS / 32; ++warp) total += of_warp[warp];
  return total;
}

__global__ void __launch_bounds__(THREADS)
rms_norm(const Pack* x, const Pack* weight, Pack* y, int columns, float eps) {
  const int packs = columns / WIDTH;
  x += (long long)blockIdx.x * packs;
  y += (long long)blockIdx.x * packs;

  float squares = 0;
  for (int place = threadIdx.x; place < packs; place += THREADS) {
    const Pack pack = x[place];
    for (int i = 0; i < WIDTH; ++i) squares += float(pack.items[i]) * float(pack.items[i]);
  }
  const float scale = rsqrtf(sum_over_block(squares) / columns + eps);

  for (int place = threadIdx.x; place < packs; place += THREADS) {
    Pack pack = x[place];
    const Pack factors = weight[place];
    for (int i = 0; i < WIDTH; ++i) pack.items[i] = SCALAR(float(pack.items[i]) * scale * float(factors.items[i]));
    y[place] = pack;
  }
}
