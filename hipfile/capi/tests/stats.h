/* The case of calls.c for the statistics. The layouts are those of hipFile 0.5's header. */

LAYOUT(hipFileOpCounter_t, 16, err, 8);
LAYOUT(hipFileStatsLevel1_t, 512, read_bytes, 96);
LAYOUT(hipFileStatsLevel1_t, 512, batch_submit_ops, 176);
LAYOUT(hipFileStatsLevel1_t, 512, batch_read_bytes, 416);
LAYOUT(hipFileStatsLevel2_t, 1024, write_size_kb_hist, 768);
LAYOUT(hipFilePerGpuStats_t, 248, write_bytes, 120);
LAYOUT(hipFilePerGpuStats_t, 248, n_mmap, 208);
LAYOUT(hipFileStatsLevel3_t, 5000, per_gpu_stats, 1032);

/* It finds the driver closed, and leaves it so. */
static void statistics_count_what_has_happened(void) {
    hipFileStatsLevel3_t before, after;
    FAILS(hipFileGetStatsL1(NULL), hipFileInvalidValue);
    OK(hipFileGetStatsL3(&before));

    OK(hipFileDriverOpen());
    in = register_fd(in_fd), out = register_fd(out_fd);
    OK(hipFileBufRegister(buffer, SIZE, 0));
    CHECK(hipFileRead(in, buffer, 1 << 20, 0, 0) == 1 << 20);
    CHECK(hipFileRead(in, found, 100, SIZE - 7, 0) == 7);
    CHECK(hipFileRead(in, NULL, 1, 0, 0) < 0 && hipFileWrite(in, buffer, 1, 0, 0) < 0);

    size_t size = 5000;
    hoff_t zero = 0;
    ssize_t result;
    void *stream = gpu_library ? gpu_stream() : NULL;
    OK(hipFileWriteAsync(out, buffer, &size, &zero, &zero, &result, stream));
    gpu_synchronize(stream);

    hipFileBatchHandle_t batch;
    hipFileIOEvents_t event;
    unsigned count = 1;
    hipFileIOParams_t entry = {.mode = hipFileBatch, .u.batch = {buffer, 1, 0, 10}, .fh = in, .opcode = hipFileBatchRead};
    OK(hipFileBatchIOSetUp(&batch, 1));
    OK(hipFileBatchIOSubmit(batch, 1, &entry, 0));
    OK(hipFileBatchIOGetStatus(batch, 1, &count, &event, NULL));
    hipFileBatchIODestroy(batch);
    OK(hipFileBufDeregister(buffer));
    FAILS(hipFileBufDeregister(buffer), hipFileMemoryNotRegistered);
    OK(hipFileDriverClose());
    OK(hipFileGetStatsL3(&after));

#define GREW(field) (after.field - before.field)
#define BASIC(field) GREW(detailed.basic.field)
#define OF_GPU(field) GREW(per_gpu_stats[0].field)
    CHECK(BASIC(read_ops.ok) == 3 && BASIC(read_ops.err) == 1 && BASIC(read_bytes) == (1 << 20) + 17);
    CHECK(BASIC(write_ops.ok) == 1 && BASIC(write_ops.err) == 1 && BASIC(write_bytes) == 5000);
    CHECK(BASIC(hdl_register_ops.ok) == 2 && BASIC(buf_register_ops.ok) == 1 && BASIC(buf_deregister_ops.err) == 1);
    CHECK(BASIC(batch_submit_ops.ok) == 1 && BASIC(batch_complete_ops.ok) == 1 && BASIC(batch_read_bytes) == 10);
    CHECK(BASIC(read_lat_sum_us) > 0 && after.detailed.basic.read_bw_bytes_per_sec > 0);
    CHECK(GREW(detailed.read_size_kb_hist[0]) == 2 && GREW(detailed.read_size_kb_hist[9]) == 1 && GREW(detailed.write_size_kb_hist[1]) == 1);

    hipFileStatsLevel2_t detailed;
    OK(hipFileGetStatsL2(&detailed));
    CHECK(memcmp(&detailed, &after.detailed, sizeof detailed) == 0);
    OK(hipFileGetStatsL1(&detailed.basic));
    CHECK(memcmp(&detailed, &after.detailed, sizeof detailed) == 0);

    /* An earlier case uses a second GPU, if there is one. */
    CHECK(after.num_gpus == (gpu_library != NULL) + (unsigned)(after.per_gpu_stats[1].n_total_reads > 0));
    if (!gpu_library)
        return;
    CHECK(OF_GPU(n_total_reads) == 2 && OF_GPU(read_bytes) == (1 << 20) + 10 && OF_GPU(n_unaligned_reads) == 1);
    CHECK(OF_GPU(n_total_writes) == 1 && OF_GPU(n_writes_err) == 1 && OF_GPU(n_posix_writes) == 1);
    CHECK(OF_GPU(n_mmap_ok) == 1 && OF_GPU(n_mmap_free) == 1 && OF_GPU(reg_bytes) == SIZE);
    CHECK(OF_GPU(n_nvfs_reads) + OF_GPU(n_posix_reads) == 2);
    const char *ais = getenv("HIPFILE_SIM_AIS");
    if (ais && strcmp(ais, "works") == 0)
        CHECK(OF_GPU(n_nvfs_reads) == 1);
    char uuid[HIPFILE_GPU_UUID_LEN];
    CHECK(gpu_call("hipDeviceGetUuid", "cuDeviceGetUuid_v2", (size_t)uuid, 0, 0, 0) == 0);
    CHECK(memcmp(uuid, after.per_gpu_stats[0].uuid, sizeof uuid) == 0);
}
