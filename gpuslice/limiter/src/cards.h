/* Tells which card of the limits file a call is about. CUDA's own numbers differ from process to process. */
#pragma once
#include "nvidia.h"

enum {
    /* The call is about host memory, or a card with no memory limit. */
    UNLIMITED = -1,
    /* The driver could not say, so it is about to fail the call. */
    UNKNOWN = -2,
};

int card_of_uuid(const char *uuid);
int card_of_device(int device);
int card_of_placement(const Placement *placement);
int current_card(void);
