#error "HIP's 8-bit float types are not available: take such a tensor as unsigned char"
