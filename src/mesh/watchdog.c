/* A thread on every rank reports its call, Lua line and progress to two judges, ranks 0 and 1, so that one is left if
 * the other is the rank that stopped. A judge ends the job on any of:
 *   - ranks that are entering calls on different meshes, each waiting for another of them;
 *   - a rank without progress for the timeout of a mesh that waits for it;
 *   - no progress anywhere for a mesh's timeout, which is what being stuck inside NCCL looks like.
 * Waiting for a rank that makes progress is never a fault. */
#include "base/progress.h"
#include "mesh/internal.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { JUDGES = 2 };
#define TICK_SECONDS 0.5
#define CYCLE_SECONDS 3.0
#define SILENT_SECONDS 2.0

typedef struct {
    uint64_t progress, group_hash;
    double timeout_seconds;
    ms_activity activity;
    bool last;
    char call[64], where[160];
    uint8_t members[]; /* a bit for each world rank, of the group that it waits in */
} report;

/* A judge's view of a rank. Times count the judge's own ticks, so suspending a whole job is no stall. */
typedef struct {
    report *latest;
    double idle_seconds, silent_seconds;
    bool in_cycle;
} view;

static struct {
    pthread_t thread;
    pthread_mutex_t mutex; /* guards `own`, `group` and `stopping` */
    pthread_cond_t wake;
    report *own;
    const ms_group *group;
    bool stopping;
    size_t report_bytes;
    MPI_Comm communicator;
    report *sent[JUDGES], *arrived;
    MPI_Request sending[JUDGES];
    view *views;
    int size;
} watchdog = {.mutex = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

void ms_watchdog_call(const char *call, const char *where, double timeout_seconds) {
    if (!watchdog.own) return;
    pthread_mutex_lock(&watchdog.mutex);
    snprintf(watchdog.own->call, sizeof watchdog.own->call, "%s", call);
    size_t length = strlen(where), room = sizeof watchdog.own->where - 1;
    snprintf(watchdog.own->where, room + 1, "%s", where + (length > room ? length - room : 0));
    if (timeout_seconds > 0) watchdog.own->timeout_seconds = timeout_seconds;
    pthread_mutex_unlock(&watchdog.mutex);
}

void ms_watchdog_activity(ms_activity activity, const ms_group *group) {
    if (!watchdog.own) return;
    pthread_mutex_lock(&watchdog.mutex);
    watchdog.own->activity = activity;
    watchdog.group = group;
    pthread_mutex_unlock(&watchdog.mutex);
}

static void send_report(int judge, bool last) {
    report *sent = watchdog.sent[judge];
    memset(sent, 0, watchdog.report_bytes);
    pthread_mutex_lock(&watchdog.mutex);
    *sent = *watchdog.own;
    const ms_group *group = watchdog.group;
    sent->progress = ms_progress_count();
    pthread_mutex_unlock(&watchdog.mutex);
    sent->last = last;
    sent->group_hash = group ? group->hash : 0;
    for (int i = 0; group && i < group->size; i++) sent->members[group->ranks[i] / 8] |= 1 << group->ranks[i] % 8;
    MPI_Issend(sent, (int)watchdog.report_bytes, MPI_BYTE, judge, 0, watchdog.communicator, &watchdog.sending[judge]);
}

static bool has_sent(int judge) {
    int done;
    MPI_Test(&watchdog.sending[judge], &done, MPI_STATUS_IGNORE);
    return done;
}

/* Returns how many ranks have yet to send their last report. */
static int receive_reports(void) {
    if (!watchdog.views) return 0;
    /* A probe that finds nothing moves MPI along, so only several in a row show that nothing is left. */
    for (int misses = 0, found; misses < 4; misses = found ? 0 : misses + 1) {
        MPI_Status status;
        MPI_Iprobe(MPI_ANY_SOURCE, 0, watchdog.communicator, &found, &status);
        if (!found) continue;
        MPI_Recv(watchdog.arrived, (int)watchdog.report_bytes, MPI_BYTE, status.MPI_SOURCE, 0, watchdog.communicator,
                 &status);
        view *rank = &watchdog.views[status.MPI_SOURCE];
        if (watchdog.arrived->progress != rank->latest->progress) rank->idle_seconds = 0;
        rank->silent_seconds = 0;
        memcpy(rank->latest, watchdog.arrived, watchdog.report_bytes);
    }
    int left = 0;
    for (int i = 0; i < watchdog.size; i++) left += !watchdog.views[i].latest->last;
    return left;
}

static ms_activity activity_of(const view *rank) {
    return rank->silent_seconds > SILENT_SECONDS ? MS_WORKING : rank->latest->activity;
}

static bool waits_for(const view *rank, int other) { return rank->latest->members[other / 8] >> other % 8 & 1; }

static _Noreturn void end_job(const char *verdict) {
    enum { LINE_BYTES = 320 };
    char *lines = ms_allocate((size_t)watchdog.size, LINE_BYTES);
    const char **texts = ms_allocate((size_t)watchdog.size, sizeof *texts);
    for (int i = 0; i < watchdog.size; i++) {
        const view *rank = &watchdog.views[i];
        const char *doing = rank->silent_seconds > SILENT_SECONDS ? "does not answer; its last call was"
                            : activity_of(rank) != MS_WORKING     ? "waits in"
                            : rank->idle_seconds > SILENT_SECONDS ? "makes no progress in or after"
                                                                  : "works in or after";
        texts[i] = lines + (size_t)i * LINE_BYTES;
        snprintf((char *)texts[i], LINE_BYTES, "%s %s%s%s", doing, rank->latest->call,
                 *rank->latest->where ? " at " : "", rank->latest->where);
    }
    fprintf(stderr, "moonshard: %s:\n", verdict);
    ms_print_by_rank(ms_group_world()->ranks, texts, watchdog.size);
    ms_world_abort("the watchdog ends the job.");
}

/* Strikes out ranks that wait for no one still in the set; those left wait for each other. */
static bool has_cycle(double grace_seconds) {
    view *views = watchdog.views;
    for (int i = 0; i < watchdog.size; i++)
        views[i].in_cycle =
            activity_of(&views[i]) == MS_ENTERING && views[i].idle_seconds > CYCLE_SECONDS + grace_seconds;
    bool any = false;
    for (bool changed = true; changed;) {
        changed = any = false;
        for (int i = 0; i < watchdog.size; i++) {
            if (!views[i].in_cycle) continue;
            bool blocked = false;
            for (int j = 0; !blocked && j < watchdog.size; j++)
                blocked = views[j].in_cycle && waits_for(&views[i], j) &&
                          views[j].latest->group_hash != views[i].latest->group_hash;
            views[i].in_cycle = blocked;
            changed = changed || !blocked;
            any = any || blocked;
        }
    }
    return any;
}

static void judge(void) {
    view *views = watchdog.views;
    double grace_seconds = TICK_SECONDS + 2.0 * ms_world()->rank;
    double least_idle = views[0].idle_seconds, least_timeout = watchdog.sent[0]->timeout_seconds;
    char verdict[200];
    if (has_cycle(grace_seconds)) end_job("ranks wait for each other in calls on different meshes");
    for (int i = 0; i < watchdog.size; i++) {
        double timeout = views[i].latest->timeout_seconds;
        if (views[i].idle_seconds < least_idle) least_idle = views[i].idle_seconds;
        if (timeout > 0 && timeout < least_timeout) least_timeout = timeout;
        if (activity_of(&views[i]) == MS_WORKING || views[i].idle_seconds <= timeout) continue;
        for (int j = 0; j < watchdog.size; j++) {
            if (!waits_for(&views[i], j) || activity_of(&views[j]) != MS_WORKING) continue;
            if (views[j].idle_seconds <= timeout + grace_seconds) continue;
            snprintf(verdict, sizeof verdict, "rank %d made no progress within the mesh's timeout of %g s", j, timeout);
            end_job(verdict);
        }
    }
    snprintf(verdict, sizeof verdict, "no rank made progress within the mesh's timeout of %g s", least_timeout);
    if (least_idle > least_timeout + grace_seconds + SILENT_SECONDS) end_job(verdict);
    for (int i = 0; i < watchdog.size; i++) {
        views[i].idle_seconds += TICK_SECONDS;
        views[i].silent_seconds += TICK_SECONDS;
    }
}

/* False once the job is ending. */
static bool sleep_one_tick(void) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += (long)(TICK_SECONDS * 1e9);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&watchdog.mutex);
    while (!watchdog.stopping && pthread_cond_timedwait(&watchdog.wake, &watchdog.mutex, &until) == 0) {
    }
    bool running = !watchdog.stopping;
    pthread_mutex_unlock(&watchdog.mutex);
    return running;
}

static void *watch(void *unused) {
    do {
        for (int i = 0; i < JUDGES; i++)
            if (has_sent(i)) send_report(i, false);
        receive_reports();
        if (watchdog.views) judge();
    } while (sleep_one_tick());
    /* No message may be left in flight at MPI_Finalize. */
    for (int left = 1; left > 0; ms_sleep_seconds(1e-4)) {
        left = receive_reports();
        for (int i = 0; i < JUDGES; i++) {
            bool sent = has_sent(i);
            left += !sent || !watchdog.sent[i]->last;
            if (sent && !watchdog.sent[i]->last) send_report(i, true);
        }
    }
    return unused;
}

void ms_watchdog_start(void) {
    watchdog.size = ms_world()->size;
    if (watchdog.size < JUDGES) return;
    MPI_Comm_dup(MPI_COMM_WORLD, &watchdog.communicator);
    watchdog.report_bytes = sizeof(report) + (size_t)watchdog.size / 8 + 1;
    watchdog.own = ms_allocate(1, watchdog.report_bytes);
    watchdog.arrived = ms_allocate(1, watchdog.report_bytes);
    ms_watchdog_call("the start of the recipe", "", MS_DEFAULT_TIMEOUT_SECONDS);
    for (int i = 0; i < JUDGES; i++) {
        watchdog.sent[i] = ms_allocate(1, watchdog.report_bytes);
        watchdog.sending[i] = MPI_REQUEST_NULL;
    }
    if (ms_world()->rank < JUDGES) watchdog.views = ms_allocate((size_t)watchdog.size, sizeof(view));
    for (int i = 0; watchdog.views && i < watchdog.size; i++)
        watchdog.views[i].latest = ms_allocate(1, watchdog.report_bytes);
    if (pthread_create(&watchdog.thread, NULL, watch, NULL) != 0) ms_world_abort("cannot start the watchdog's thread");
}

void ms_watchdog_stop(void) {
    if (!watchdog.own) return;
    pthread_mutex_lock(&watchdog.mutex);
    watchdog.stopping = true;
    pthread_cond_signal(&watchdog.wake);
    pthread_mutex_unlock(&watchdog.mutex);
    pthread_join(watchdog.thread, NULL);
    MPI_Comm_free(&watchdog.communicator);
}
