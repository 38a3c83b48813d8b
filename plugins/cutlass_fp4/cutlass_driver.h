/* CUTLASS would print a failure of the driver and go on. gemms.c makes the calls for it, and keeps the result. Include
 * this before any header of CUTLASS or CUDA. */
#ifndef MOE_FP4_CUTLASS_DRIVER_H
#define MOE_FP4_CUTLASS_DRIVER_H

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#define cuTensorMapEncodeTiled fp4_encode_tensor_map
#define cuDriverGetVersion fp4_driver_version

#endif
