/* Processes take turns on a device. Nothing runs in the background: whoever looks works out what has happened. */
#include "ledger.h"

#define TURN_NS 2000000ULL

static Turn *turn_of(u64 device) {
    Turn *turn = ledger->turn, *last = turn + sizeof ledger->turn / sizeof *turn - 1;
    while (turn < last && turn->device && turn->device != device) turn++;
    turn->device = device;
    return turn;
}

static bool has_work(const Client *c, u64 device) { return c->device == device && c->done < c->submitted; }

/* Returns the client that has the device, or NULL if it is idle. */
static Client *next_client(Turn *turn) {
    if (turn->turn_left && has_work(&ledger->client[turn->client], turn->device)) return &ledger->client[turn->client];
    for (unsigned i = 1; i <= ledger->clients; i++) {
        unsigned next = (turn->client + i) % ledger->clients;
        if (!has_work(&ledger->client[next], turn->device)) continue;
        turn->client = next;
        turn->turn_left = TURN_NS;
        return &ledger->client[next];
    }
    return NULL;
}

void take_turns(u64 device) {
    Turn *turn = turn_of(device);
    u64 now = now_ns();
    for (Client *c; turn->clock < now && (c = next_client(turn));) {
        u64 number = turn->clock / SAMPLE_NS, until = MIN(now, (number + 1) * SAMPLE_NS);
        u64 ran = MIN(MIN(turn->turn_left, c->submitted - c->done), until - turn->clock);
        __typeof__(*c->sample) *sample = &c->sample[number % SAMPLES];
        sample->busy = (sample->number == number ? sample->busy : 0) + ran;
        sample->number = number;
        c->done += ran;
        turn->clock += ran;
        turn->turn_left -= ran;
    }
    turn->clock = now;
    EACH_CLIENT(c) if (has_work(c, device) && pid_of(c) < 0) c->submitted = c->done;
}
