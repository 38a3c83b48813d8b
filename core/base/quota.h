/* What the system and any container leave this process. */
#ifndef MOE_BASE_QUOTA_H
#define MOE_BASE_QUOTA_H

#include <stdint.h>

/* At most `threads`. More than a container's quota pays for are throttled, all together. */
uint64_t moe_threads_within_quota(uint64_t threads);

/* The bytes that could be taken without swapping or being killed; UINT64_MAX if nothing tells. */
uint64_t moe_available_memory(void);

#endif
