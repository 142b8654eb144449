/* Decides whether an allocation fits the container's share of a card. Any card may be UNLIMITED or UNKNOWN. */
#pragma once
#include "cards.h"

/* Claims `bytes` for an allocation that is about to be made, or reports `call` as refused. */
bool admit(int card, u64 bytes, const char *call);
/* Ends an admitted claim once the driver has answered, and passes that answer on. */
int settle(int card, u64 bytes, int answer);
/* Measures the card after `call` took an unknown amount. If the share is exceeded, reports the call as refused. */
bool still_fits(int card, const char *call);
/* Adds to this process's managed memory, which NVML does not show. */
void count_managed(int card, long long bytes);
/* Measures what the container uses of a card that has a limit. `device` is as for `measure`. */
u64 used_bytes(int card, Handle device);
/* Makes sure that the container's other processes count this one. Call it before this one takes any memory. */
void join(int card);
