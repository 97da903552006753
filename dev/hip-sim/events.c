/* KFD's events, on which the runtime's threads sleep until a GPU or another thread sets them.
 *
 * An event's age counts how often it has been set. A waiter sleeps while the age is one that it has
 * seen, so no wake-up is lost. */
#include "abi.h"
#include "sim.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

enum {
    MAX_EVENTS = 4096,
    /* No event is ever this young, so a waiter that has seen only this age does not sleep. */
    NO_AGE = 0,
    FIRST_AGE = 1,
};

struct event {
    bool live;
    bool is_set;
    bool resets_itself;
    bool is_signal;
    u32 waiters;
    u64 age;
};

static struct event events[MAX_EVENTS];
static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t event_aged = PTHREAD_COND_INITIALIZER;

int event_create(struct kfd_ioctl_create_event_args *args) {
    pthread_mutex_lock(&events_lock);
    /* The runtime takes an id of zero to mean no event. */
    u32 id = 1;
    while (id < MAX_EVENTS && (events[id].live || events[id].waiters))
        id++;
    if (id < MAX_EVENTS) {
        events[id] = (struct event){
            .live = true,
            .resets_itself = args->auto_reset,
            .is_signal = args->event_type == KFD_IOC_EVENT_SIGNAL,
            .age = FIRST_AGE,
        };
    }
    pthread_mutex_unlock(&events_lock);
    if (id == MAX_EVENTS)
        return ENOSPC;

    args->event_id = id;
    args->event_slot_index = id;
    args->event_trigger_data = id;
    /* The runtime has made the page of events itself, and only checks that this is not zero. */
    args->event_page_offset = 1;
    return 0;
}

int event_set(u32 id) {
    if (id >= MAX_EVENTS)
        return EINVAL;
    struct event *event = &events[id];
    pthread_mutex_lock(&events_lock);
    event->is_set = !event->resets_itself || !event->waiters;
    event->age++;
    if (event->waiters)
        pthread_cond_broadcast(&event_aged);
    pthread_mutex_unlock(&events_lock);
    return 0;
}

int event_reset(u32 id) {
    if (id >= MAX_EVENTS)
        return EINVAL;
    pthread_mutex_lock(&events_lock);
    events[id].is_set = false;
    pthread_mutex_unlock(&events_lock);
    return 0;
}

int event_destroy(u32 id) {
    /* Setting it wakes its waiters. */
    int error = event_set(id);
    if (error)
        return error;
    pthread_mutex_lock(&events_lock);
    events[id].live = false;
    pthread_mutex_unlock(&events_lock);
    return 0;
}

static bool tracks_age(const struct awaited_event *awaited) {
    return events[awaited->id].is_signal && awaited->age != NO_AGE;
}

/* Adds a waiter to the event, and returns the age that the waiter has seen. */
static u64 begin_wait(const struct awaited_event *awaited) {
    struct event *event = &events[awaited->id];
    event->waiters++;
    if (event->is_set) {
        event->is_set = !event->resets_itself;
        return NO_AGE;
    }
    return tracks_age(awaited) ? awaited->age : event->age;
}

static void end_wait(struct awaited_event *awaited) {
    struct event *event = &events[awaited->id];
    event->waiters--;
    if (tracks_age(awaited))
        awaited->age = event->age;
}

static bool is_over(const struct kfd_ioctl_wait_events_args *args, const u64 *seen_ages) {
    const struct awaited_event *list = (const void *)args->events_ptr;
    u32 fired = 0;
    for (u32 i = 0; i < args->num_events; i++)
        fired += events[list[i].id].age != seen_ages[i];
    return args->wait_for_all ? fired == args->num_events : fired > 0;
}

static struct timespec deadline_after(u32 milliseconds) {
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    u64 nanoseconds = deadline.tv_nsec + milliseconds * 1000000ull;
    deadline.tv_sec += nanoseconds / 1000000000;
    deadline.tv_nsec = nanoseconds % 1000000000;
    return deadline;
}

int event_wait(struct kfd_ioctl_wait_events_args *args) {
    struct awaited_event *list = (void *)args->events_ptr;
    for (u32 i = 0; i < args->num_events; i++)
        if (list[i].id >= MAX_EVENTS)
            return EINVAL;
    u64 *seen_ages = calloc(args->num_events, sizeof *seen_ages);
    if (!seen_ages)
        return ENOMEM;
    /* The largest timeout means for ever, and 49 days is near enough. */
    struct timespec deadline = deadline_after(args->timeout);

    pthread_mutex_lock(&events_lock);
    for (u32 i = 0; i < args->num_events; i++)
        seen_ages[i] = begin_wait(&list[i]);
    bool timed_out = args->timeout == 0;
    while (!is_over(args, seen_ages) && !timed_out)
        timed_out = pthread_cond_clockwait(&event_aged, &events_lock, CLOCK_MONOTONIC, &deadline);
    args->wait_result =
        is_over(args, seen_ages) ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
    for (u32 i = 0; i < args->num_events; i++)
        end_wait(&list[i]);
    pthread_mutex_unlock(&events_lock);

    free(seen_ages);
    return 0;
}
