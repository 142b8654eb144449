/* Use is measured, not added up from pointers, so it includes contexts, modules, pools and graphs, and forgets the
 * dead. Between measurements, a card's use is at most `base + claimed`:
 *
 * - `claimed` only grows, by every request, admitted or not.
 * - A measurement reads `claimed`, then the bytes in flight, then NVML, and sets `base` to the last two minus the
 * first.
 * - A request enters `in_flight`, then `claimed`, and leaves `in_flight` once the driver has answered.
 *
 * So a measurement finds each allocation in NVML, in flight, or in a later `claimed`, and sometimes twice. Every `base`
 * is thus an upper bound, however old, and no process needs a lock that another could die or be stopped holding. */
#include "account.h"

#include "measure.h"

#include <stdatomic.h>

#define MEASUREMENT_LIFETIME SECOND
/* For other allocations to end, while they leave it open whether this one fits. */
#define PATIENCE (5 * SECOND)
#define NAMING_PATIENCE (2 * SECOND)
#define BETWEEN_REPORTS (10 * SECOND)

typedef struct {
    u64 settled, in_flight;
    Measurement measurement;
} Use;

static u64 share_of(int card) { return folder()->limits[card].share; }

static Use measure_use(int card, Handle device) {
    struct Account *account = &state()->accounts[card];
    u64 started = now(), claimed = account->claimed;
    Holders holders;
    list_holders(card, &holders);
    Measurement measured = measure(card, device, &holders);
    account->base = measured.bytes + holders.managed + holders.in_flight - claimed;
    account->measured_at = started;
    return (Use){measured.bytes + holders.managed, holders.in_flight, measured};
}

u64 used_bytes(int card, Handle device) { return measure_use(card, device).settled; }

static _Atomic bool joined;

void forget_joining(void) { joined = false; }

void join(int card) {
    if (joined) return;
    own_holdings();
    for (u64 started = now(); now() - started < NAMING_PATIENCE; sleep_for(20 * MILLISECOND)) {
        Measurement measured = measure_use(card, NULL).measurement;
        if (measured.sees_this_process || !measured.awaits_name) break;
    }
    joined = true;
}

static bool refuse(int card, u64 used, u64 bytes, const char *call) {
    static _Atomic u64 last_report;
    u64 time = now(), last = last_report;
    state()->refusals[card]++;
    /* Frameworks free their caches and try again, some of them in a loop. */
    if ((!last || time - last > BETWEEN_REPORTS) && atomic_compare_exchange_strong(&last_report, &last, time))
        say("refused %s: it would bring the memory in use on card %s to %llu MiB, and the share is %llu MiB; "
            "ask for more GPU memory or use less",
            call, folder()->limits[card].uuid, round_up(used, MIB) / MIB + round_up(bytes, MIB) / MIB,
            share_of(card) / MIB);
    return false;
}

/* Claims the bytes, and says whether they fit by the last measurement. */
static bool claim(int card, u64 bytes) {
    struct Account *account = &state()->accounts[card];
    /* Read first: a `base` from after the claim would stand for a later `claimed`. */
    u64 measured_at = account->measured_at, base = account->base;
    own_holdings()[card].in_flight += bytes;
    u64 at_most = base + atomic_fetch_add(&account->claimed, bytes) + bytes;
    return at_most <= share_of(card) && now() - measured_at < MEASUREMENT_LIFETIME;
}

static bool admit_by_measuring(int card, u64 bytes, const char *call) {
    for (u64 started = now(), pause = MILLISECOND;; pause = smaller(2 * pause, SECOND / 4)) {
        /* With no claim, so that a request which cannot fit holds nobody up. */
        Use use = measure_use(card, NULL);
        if (use.settled + bytes > share_of(card)) return refuse(card, use.settled, bytes, call);
        if (claim(card, bytes)) return true;
        /* With a claim, so that others who allocate and free without a pause cannot starve this one. */
        use = measure_use(card, NULL);
        if (use.settled + use.in_flight <= share_of(card)) return true;
        settle(card, bytes, 0);
        /* Last, because the time may have gone to NVML, which waits for the driver's lock. */
        if (now() - started > PATIENCE) return refuse(card, use.settled + use.in_flight - bytes, bytes, call);
        /* For a random time, or rivals for the last room would keep meeting. */
        sleep_for(now() * 7919 % pause);
    }
}

static bool admit_on_any_card(u64 bytes, const char *call) {
    int largest = 0;
    for (int card = 1; card < folder()->cards; card++)
        if (share_of(card) > share_of(largest)) largest = card;
    return bytes <= share_of(largest) || refuse(largest, 0, bytes, call);
}

bool admit(int card, u64 bytes, const char *call) {
    if (card < 0) return card == UNLIMITED || admit_on_any_card(bytes, call);
    join(card);
    if (bytes > share_of(card)) return refuse(card, used_bytes(card, NULL), bytes, call);
    if (claim(card, bytes)) return true;
    settle(card, bytes, 0);
    return admit_by_measuring(card, bytes, call);
}

int settle(int card, u64 bytes, int answer) {
    if (card >= 0) own_holdings()[card].in_flight -= bytes;
    return answer;
}

bool still_fits(int card, const char *call) {
    if (card < 0) return true;
    join(card);
    /* Voids every measurement begun before now, since it may have missed the new memory. */
    state()->accounts[card].claimed += share_of(card) + 1;
    Measurement measured = measure_use(card, NULL).measurement;
    if (!measured.sees_this_process && !measured.failed)
        SAY_ONCE("NVML does not show this process's memory under a process ID that it knows, so that memory is not "
                 "counted; with a driver before 545, the device plugin must be running, or else use the host's PID "
                 "namespace");
    return admit(card, 0, call);
}

void count_managed(int card, long long bytes) { own_holdings()[card].managed += bytes; }
