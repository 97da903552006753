/* Keeps the hardware queues, and the one thread that stands for every GPU.
 *
 * That thread gives each queue a turn. A queue runs its packets in order, and one that must wait
 * holds up its own queue and no other. */
#include "sim.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
    MAX_QUEUES = 256,
    PACKETS_PER_TURN = 16,
    /* A doorbell is plain memory, so the thread polls. It naps longer once it has been idle for
     * some milliseconds. */
    SHORT_NAP_MICROSECONDS = 20,
    SHORT_NAPS = 200,
    LONG_NAP_MICROSECONDS = 200,
    TIMER_SLACK_NANOSECONDS = 1000,
};

static struct queue queues[MAX_QUEUES];

/* Returns how many packets it finished. */
static u32 take_turn(struct queue *queue) {
    if (!LOAD(&queue->live))
        return 0;
    u32 finished = 0;
    pthread_mutex_lock(&driver_lock);
    while (queue->live && finished < PACKETS_PER_TURN && queue->run_packet(queue) == FINISHED)
        finished++;
    pthread_mutex_unlock(&driver_lock);
    return finished;
}

static void *run_queues(void *unused) {
    prctl(PR_SET_NAME, "simulated-gpu");
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NANOSECONDS);
    for (u64 naps = 0;;) {
        u32 finished = 0;
        for (u32 id = 0; id < MAX_QUEUES; id++)
            finished += take_turn(&queues[id]);
        if (finished)
            naps = 0;
        else
            usleep(naps++ < SHORT_NAPS ? SHORT_NAP_MICROSECONDS : LONG_NAP_MICROSECONDS);
    }
    return unused;
}

/* The thread blocks all signals, because a GPU would never take one of the program's. */
static int start_thread_once(void) {
    static bool started;
    if (started)
        return 0;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_queues, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    started = !error;
    return error;
}

int queue_create(struct kfd_ioctl_create_queue_args *args) {
    u32 gpu = args->gpu_id - FIRST_GPU_ID;
    bool is_aql = args->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL;
    bool is_pm4 = args->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE;
    if (gpu >= options()->gpus || is_pm4)
        return EINVAL;
    u32 id = 0;
    while (id < MAX_QUEUES && queues[id].live)
        id++;
    if (id == MAX_QUEUES || start_thread_once())
        return ENOMEM;

    args->queue_id = id;
    args->doorbell_offset = gpu * DOORBELLS_SIZE + id * sizeof(u64);
    u64 *doorbell = (u64 *)device_bytes(args->doorbell_offset);
    *doorbell = 0;
    queues[id] = (struct queue){
        .gpu = gpu,
        .run_packet = is_aql ? aql_run_packet : sdma_run_packet,
        .ring = gpu_writable(gpu, args->ring_base_address, args->ring_size),
        .ring_size = args->ring_size,
        .read_position = gpu_writable(gpu, args->read_pointer_address, sizeof(u64)),
        .write_position = gpu_readable(gpu, args->write_pointer_address, sizeof(u64)),
        .doorbell = doorbell,
    };
    STORE(&queues[id].live, true);
    return 0;
}

int queue_destroy(struct kfd_ioctl_destroy_queue_args *args) {
    if (args->queue_id >= MAX_QUEUES)
        return EINVAL;
    STORE(&queues[args->queue_id].live, false);
    return 0;
}
