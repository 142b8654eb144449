/* Counts managed memory by its pointers, because its pages escape the driver's own accounting. */
#pragma once
#include "nvidia.h"

bool is_managed(u64 pointer);
/* Counts memory that was admitted, and is not settled yet, until it is freed. */
void hold_managed(int card, u64 pointer, u64 bytes);
/* Stops counting memory that went with its context. */
void drop_dead_managed(void);
