#include "cards.h"

#include "driver.h"
#include "folder.h"

#include <stdio.h>
#include <string.h>

int card_of_uuid(const char *uuid) {
    const Folder *limits = folder();
    for (int card = 0; card < limits->cards; card++)
        if (!strncmp(uuid, limits->limits[card].uuid, sizeof limits->limits[card].uuid)) return card;
    return UNLIMITED;
}

static int ask_driver(int device) {
    unsigned char bytes[16];
    char uuid[48] = "GPU", *end = uuid + 3;
    if (DRIVER(cuDeviceGetUuid, bytes, device)) return UNKNOWN;
    for (int i = 0; i < 16; i++) end += sprintf(end, i != 2 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x", bytes[i]);
    return card_of_uuid(uuid);
}

int card_of_device(int device) {
    /* Offset, so that zero is UNKNOWN. */
    static _Atomic int known[MOST_CARDS];
    if (!folder()->cards) return UNLIMITED;
    if (device < 0) return UNKNOWN;
    if (device >= MOST_CARDS) return ask_driver(device);
    if (!known[device]) known[device] = ask_driver(device) - UNKNOWN;
    return known[device] + UNKNOWN;
}

int card_of_placement(const Placement *placement) {
    if (!placement || placement->type != ALLOCATION_PINNED) return UNLIMITED;
    if (placement->location == LOCATION_DEVICE_DOMAIN) return card_of_device(placement->device_of_domain);
    return placement->location == LOCATION_DEVICE ? card_of_device(placement->device) : UNLIMITED;
}

int current_card(void) {
    int device;
    return card_of_device(DRIVER(cuCtxGetDevice, &device) ? -1 : device);
}
