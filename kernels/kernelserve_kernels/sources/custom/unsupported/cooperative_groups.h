#error "cooperative groups are not available: use __syncthreads, __syncwarp and shuffles"
