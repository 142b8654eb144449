/* Opens the ledger, and keeps its accounts. A client lives for as long as its process holds a record lock. */
#include "ledger.h"
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>

enum { UNTOUCHED, PREPARING, READY };

Ledger *ledger;
/* Never closed, since that would drop the process's locks. */
static int file = -1;
static struct {
    u64 host_pid, cgroup[MOST_CGROUPS];
} self;

/* Asks kernel_module.py for the ledger, and for what only the host can tell of this process. */
static int ask_module(const char *path) {
    struct sockaddr_un address = {AF_UNIX};
    char control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8)));
    struct iovec data = {&self, sizeof self};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = control};
    message.msg_controllen = sizeof control;
    int received = -1, place = open(path, O_PATH | O_CLOEXEC), peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    /* The path itself may be too long for a socket's address. */
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", place);
    if (!connect(peer, (struct sockaddr *)&address, sizeof address) &&
        TEMP_FAILURE_RETRY(recvmsg(peer, &message, MSG_CMSG_CLOEXEC)) > 0 && CMSG_FIRSTHDR(&message))
        memcpy(&received, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof received);
    close(peer);
    close(place);
    return received;
}

static int open_file(void) {
    char path[PATH_SIZE];
    int opened = -1;
    self.host_pid = getpid();
    if (find_installed("run/nvidia-persistenced/socket", path) ||
        find_installed("var/run/nvidia-persistenced/socket", path))
        opened = ask_module(path);
    snprintf(path, sizeof path, "%s.socket", state_path());
    if (opened < 0) opened = ask_module(path);
    snprintf(path, sizeof path, "%s.ledger", state_path());
    return opened < 0 ? open(path, O_RDWR | O_CLOEXEC) : opened;
}

static void prepare(Ledger *mapped) {
    if (__atomic_compare_exchange_n(&mapped->readiness, &(int){UNTOUCHED}, PREPARING, false, __ATOMIC_SEQ_CST,
                                    __ATOMIC_SEQ_CST)) {
        pthread_mutexattr_t kind;
        pthread_mutexattr_init(&kind);
        pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&mapped->mutex, &kind);
        mapped->readiness = READY;
    }
    while (mapped->readiness != READY) usleep(100);
}

bool open_ledger(void) {
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    if (__atomic_load_n(&ledger, __ATOMIC_ACQUIRE)) return true;
    pthread_mutex_lock(&opening);
    if (file < 0 && (file = open_file()) >= 0 && lseek(file, 0, SEEK_END) >= (off_t)sizeof *ledger) {
        Ledger *mapped = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapped != MAP_FAILED) prepare(mapped), __atomic_store_n(&ledger, mapped, __ATOMIC_RELEASE);
    }
    pthread_mutex_unlock(&opening);
    return ledger;
}

u64 key_of(const char *uuid) {
    u64 hash = 0xcbf29ce484222325;
    while (*uuid) hash = (hash ^ *uuid++) * 0x100000001b3;
    return hash;
}

u64 now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ULL + time.tv_nsec;
}

void sleep_ns(u64 duration) {
    struct timespec left = {duration / 1000000000, duration % 1000000000};
    while (nanosleep(&left, &left) && errno == EINTR) continue;
}

void lock_ledger(void) {
    if (pthread_mutex_lock(&ledger->mutex) == EOWNERDEAD) pthread_mutex_consistent(&ledger->mutex);
}

void unlock_ledger(void) { pthread_mutex_unlock(&ledger->mutex); }

static struct flock lock_of(const Client *client) {
    return (struct flock){.l_type = F_WRLCK, .l_start = client - ledger->client, .l_len = 1};
}

/* F_GETLK would overlook this process's own lock. */
int pid_of(const Client *client) {
    struct flock lock = lock_of(client);
    return fcntl(file, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK ? -1 : lock.l_pid;
}

Client *new_client(u64 card, u64 device) {
    for (Client *c = ledger->client; c < ledger->client + MOST_CLIENTS; c++) {
        struct flock lock = lock_of(c);
        if (pid_of(c) >= 0 || fcntl(file, F_SETLK, &lock)) continue;
        *c = (Client){.card = card, .device = device, .host_pid = self.host_pid};
        memcpy(c->cgroup, self.cgroup, sizeof c->cgroup);
        ledger->clients = MAX(ledger->clients, c - ledger->client + 1);
        return c;
    }
    return NULL;
}

static bool is_under(const Client *client, u64 cgroup) {
    for (int i = 0; cgroup && i < MOST_CGROUPS; i++)
        if (client->cgroup[i] == cgroup) return true;
    return !cgroup;
}

/* Counts the dead too, until `used_bytes` has buried them. It makes no system call. */
static u64 at_most_used(u64 device, u64 cgroup) {
    u64 bytes = 0;
    EACH_CLIENT(c) if ((c->device == device || c->card == device) && is_under(c, cgroup)) bytes += c->bytes;
    return bytes;
}

u64 used_bytes(u64 device, u64 cgroup) {
    EACH_CLIENT(c) if (c->bytes && (c->device == device || c->card == device) && pid_of(c) < 0) c->bytes = 0;
    return at_most_used(device, cgroup);
}

static bool fits(u64 device, u64 cgroup, u64 bytes, u64 capacity) {
    return bytes <= left_of(capacity, at_most_used(device, cgroup)) ||
           bytes <= left_of(capacity, used_bytes(device, cgroup));
}

bool charge(Client *client, u64 bytes, u64 capacity) {
    for (Limit *l = ledger->limit; l < ledger->limit + ledger->limits; l++)
        if (l->card == client->device && is_under(client, l->cgroup) && !fits(l->card, l->cgroup, bytes, l->hard))
            return false;
    if (!fits(client->device, 0, bytes, capacity)) return false;
    client->bytes += bytes;
    return true;
}

Limit *find_limit(u64 card, u64 cgroup) {
    for (Limit *l = ledger->limit; l < ledger->limit + ledger->limits; l++)
        if (l->card == card && l->cgroup == cgroup) return l;
    return NULL;
}

void show_own_limit(u64 device, u64 *total, u64 *available) {
    Limit *limit = find_limit(device, self.cgroup[0]);
    if (!limit) return;
    u64 allowed = left_of(limit->hard, used_bytes(device, limit->cgroup));
    *total = MIN(*total, limit->hard);
    *available = MIN(*available, allowed);
}
