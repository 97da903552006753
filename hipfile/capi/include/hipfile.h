#ifndef HIPFILE_H
#define HIPFILE_H

/* Made by `cargo xtask header`. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <time.h>

#if __has_include(<hip/hip_runtime_api.h>)
#if !defined(__HIP_PLATFORM_AMD__) && !defined(__HIP_PLATFORM_NVIDIA__)
#define __HIP_PLATFORM_AMD__
#endif
#include <hip/hip_runtime_api.h>
#else
// With CUDA, cast a CUstream or cudaStream_t to hipStream_t.
typedef unsigned hipError_t;
typedef struct ihipStream_t *hipStream_t;
#endif

#define HIPFILE_API

typedef off_t hoff_t;

// For an error code, or a result that holds one negated.
#define IS_HIPFILE_ERR(code) (abs((int)(code)) > HIPFILE_BASE_ERR)
#define HIPFILE_ERRSTR(code) hipFileGetOpErrorString((hipFileOpError_t)abs((int)(code)))
// For a hipFileError_t.
#define IS_HIP_DRV_ERR(error) ((error).err == hipFileHipDriverError)
#define HIP_DRV_ERR(error) ((error).hip_drv_err)

#define HIPFILE_VERSION_MAJOR 0

#define HIPFILE_VERSION_MINOR 4

#define HIPFILE_VERSION_PATCH 0

#define HIPFILE_BASE_ERR 5000

#define HIPFILE_STREAM_FIXED_BUF_OFFSET 1

#define HIPFILE_STREAM_FIXED_FILE_OFFSET 2

#define HIPFILE_STREAM_FIXED_FILE_SIZE 4

#define HIPFILE_STREAM_PAGE_ALIGNED_INPUTS 8

#define HIPFILE_STREAM_FLAGS_MASK 15

#define HIPFILE_RDMA_REGISTER 1

#define HIPFILE_RDMA_RELAXED_ORDERING 2

#define HIPFILE_MAX_GPUS 16

#define HIPFILE_GPU_UUID_LEN 16

// What went wrong. `hipFileGetOpErrorString` describes each.
typedef enum hipFileOpError {
  hipFileSuccess = 0,
  hipFileDriverNotInitialized = 5001,
  hipFileDriverInvalidProps = 5002,
  hipFileDriverUnsupportedLimit = 5003,
  hipFileDriverVersionMismatch = 5004,
  hipFileDriverVersionReadError = 5005,
  hipFileDriverClosing = 5006,
  hipFilePlatformNotSupported = 5007,
  hipFileIONotSupported = 5008,
  hipFileDeviceNotSupported = 5009,
  hipFileDriverError = 5010,
  hipFileHipDriverError = 5011,
  hipFileHipPointerInvalid = 5012,
  hipFileHipMemoryTypeInvalid = 5013,
  hipFileHipPointerRangeError = 5014,
  hipFileHipContextMismatch = 5015,
  hipFileInvalidMappingSize = 5016,
  hipFileInvalidMappingRange = 5017,
  hipFileInvalidFileType = 5018,
  hipFileInvalidFileOpenFlag = 5019,
  hipFileDIONotSet = 5020,
  hipFileInvalidValue = 5022,
  hipFileMemoryAlreadyRegistered = 5023,
  hipFileMemoryNotRegistered = 5024,
  hipFilePermissionDenied = 5025,
  hipFileDriverAlreadyOpen = 5026,
  hipFileHandleNotRegistered = 5027,
  hipFileHandleAlreadyRegistered = 5028,
  hipFileDeviceNotFound = 5029,
  hipFileInternalError = 5030,
  hipFileGetNewFDFailed = 5031,
  hipFileDriverSetupError = 5033,
  hipFileIODisabled = 5034,
  hipFileBatchSubmitFailed = 5035,
  hipFileGPUMemoryPinningFailed = 5036,
  hipFileBatchFull = 5037,
  hipFileAsyncNotSupported = 5038,
  hipFileIOMaxError = 5039,
} hipFileOpError_t;

// An event is Complete, Failed or Canceled.
typedef enum hipFileStatus {
  hipFileWaiting = 1,
  hipFilePending = 2,
  hipFileInvalid = 4,
  hipFileCanceled = 8,
  hipFileComplete = 16,
  hipFileTimeout = 32,
  hipFileFailed = 64,
} hipFileStatus_t;

// Only descriptors are supported.
typedef enum hipFileFileHandleType {
  hipFileHandleTypeOpaqueFD = 1,
  hipFileHandleTypeOpaqueWin32 = 2,
  hipFileHandleTypeUserspaceFS = 3,
} hipFileFileHandleType_t;

// What a batch entry does.
typedef enum hipFileOpcode {
  hipFileBatchRead = 0,
  hipFileBatchWrite = 1,
} hipFileOpcode_t;

// The one kind of batch entry.
typedef enum hipFileBatchMode {
  hipFileBatch = 1,
} hipFileBatchMode_t;

// Bit numbers in `driver_status_flags`.
typedef enum hipFileDriverStatusFlags {
  hipFileLustreSupported = 0,
  hipFileWekaFSSupported = 1,
  hipFileNFSSupported = 2,
  hipFileGPFSSupported = 3,
  hipFileNVMeSupported = 4,
  hipFileNVMeoFSupported = 5,
  hipFileSCSISupported = 6,
  hipFileScaleFluxCSDSupported = 7,
  hipFileNVMeshSupported = 8,
  hipFileBeeGFSSupported = 9,
  hipFileNVMeP2PSupported = 11,
  hipFileScatefsSupported = 12,
} hipFileDriverStatusFlags_t;

// Bit numbers in `driver_control_flags`.
typedef enum hipFileDriverControlFlags {
  hipFileUsePollMode = 0,
  hipFileAllowCompatMode = 1,
} hipFileDriverControlFlags_t;

// Bit numbers in `feature_flags`.
typedef enum hipFileFeatureFlags {
  hipFileDynRoutingSupported = 0,
  hipFileBatchIOSupported = 1,
  hipFileStreamsSupported = 2,
  hipFileParallelIOSupported = 3,
} hipFileFeatureFlags_t;

// Numeric settings.
typedef enum hipFileSizeTConfigParameter_t {
  hipFileParamProfileStats = 0,
  hipFileParamExecutionMaxIOQueueDepth = 1,
  hipFileParamExecutionMaxIOThreads = 2,
  hipFileParamExecutionMinIOThresholdSizeKB = 3,
  hipFileParamExecutionMaxRequestParallelism = 4,
  hipFileParamPropertiesMaxDirectIOSizeKB = 5,
  hipFileParamPropertiesMaxDeviceCacheSizeKB = 6,
  hipFileParamPropertiesPerBufferCacheSizeKB = 7,
  hipFileParamPropertiesMaxDevicePinnedMemSizeKB = 8,
  hipFileParamPropertiesIOBatchsize = 9,
  hipFileParamPollthresholdSizeKB = 10,
  hipFileParamPropertiesBatchIOTimeoutMs = 11,
} hipFileSizeTConfigParameter_t;

// Settings that are on or off.
typedef enum hipFileBoolConfigParameter_t {
  hipFileParamPropertiesUsePollMode = 0,
  hipFileParamPropertiesAllowCompatMode = 1,
  hipFileParamForceCompatMode = 2,
  hipFileParamFsMiscApiCheckAggressive = 3,
  hipFileParamExecutionParallelIO = 4,
  hipFileParamProfileNvtx = 5,
  hipFileParamPropertiesAllowSystemMemory = 6,
  hipFileParamUsePcip2pdma = 7,
  hipFileParamPreferIOUring = 8,
  hipFileParamForceOdirectMode = 9,
  hipFileParamSkipTopologyDetection = 10,
  hipFileParamStreamMemopsBypass = 11,
} hipFileBoolConfigParameter_t;

// Settings that are text.
typedef enum hipFileStringConfigParameter_t {
  hipFileParamLoggingLevel = 0,
  hipFileParamEnvLogfilePath = 1,
  hipFileParamLogDir = 2,
} hipFileStringConfigParameter_t;

// A result. `hip_drv_err` is the GPU runtime's code if `err` is `hipFileHipDriverError`.
typedef struct hipFileError {
  enum hipFileOpError err;
  hipError_t hip_drv_err;
} hipFileError_t;

// A batch.
typedef void *hipFileBatchHandle_t;

// A batch entry's range.
typedef struct hipFileIOBatchParams {
  void *devPtr_base;
  int64_t file_offset;
  int64_t devPtr_offset;
  size_t size;
} hipFileIOBatchParams;

// The parameters of each mode.
typedef union hipFileIOModeParams {
  struct hipFileIOBatchParams batch;
} hipFileIOModeParams;

// A registered file.
typedef void *hipFileHandle_t;

// A batch entry. Its `cookie` comes back in its event.
typedef struct hipFileIOParams {
  hipFileBatchMode_t mode;
  union hipFileIOModeParams u;
  hipFileHandle_t fh;
  hipFileOpcode_t opcode;
  void *cookie;
} hipFileIOParams_t;

// A finished entry. Read `ret` as signed: the bytes moved, or a negated errno or hipFile code.
typedef struct hipFileIOEvents {
  void *cookie;
  enum hipFileStatus status;
  size_t ret;
} hipFileIOEvents_t;

// A file's descriptor.
typedef union hipFileDescrHandle {
  int fd;
  void *hFile;
} hipFileDescrHandle;

// For user-space file systems, which are not supported.
typedef struct hipFileRDMAInfo {
  int version;
  int desc_len;
  const char *desc_str;
} hipFileRDMAInfo_t;

// For user-space file systems, which are not supported.
typedef struct hipFileFSOps {
  const char *(*fs_type)(void*);
  int (*getRDMADeviceList)(void*, struct sockaddr**);
  int (*getRDMADevicePriority)(void*, char*, size_t, hoff_t, struct sockaddr*);
  ssize_t (*read)(void*, char*, size_t, hoff_t, struct hipFileRDMAInfo*);
  ssize_t (*write)(void*, const char*, size_t, hoff_t, struct hipFileRDMAInfo*);
} hipFileFSOps_t;

// A file to register.
typedef struct hipFileDescr {
  hipFileFileHandleType_t type;
  union hipFileDescrHandle handle;
  const struct hipFileFSOps *fs_ops;
} hipFileDescr_t;

// Sizes are in KiB.
typedef struct hipFileDriverFsProps {
  unsigned int major_version;
  unsigned int minor_version;
  uint64_t poll_thresh_size;
  uint64_t max_direct_io_size;
  unsigned int driver_status_flags;
  unsigned int driver_control_flags;
} hipFileDriverFsProps;

// The settings in force. Sizes are in KiB.
typedef struct hipFileDriverProps {
  struct hipFileDriverFsProps nvfs;
  unsigned int feature_flags;
  uint64_t max_device_cache_size;
  uint64_t per_buffer_cache_size;
  uint64_t max_device_pinned_mem_size;
  unsigned int max_batch_io_count;
  unsigned int max_batch_io_timeout_msecs;
} hipFileDriverProps_t;

// How often something has worked, and how often it has failed.
typedef struct hipFileOpCounter {
  uint64_t ok;
  uint64_t err;
} hipFileOpCounter_t;

// The whole process's counts, rates and latencies.
typedef struct hipFileStatsLevel1 {
  struct hipFileOpCounter read_ops;
  struct hipFileOpCounter write_ops;
  struct hipFileOpCounter hdl_register_ops;
  struct hipFileOpCounter hdl_deregister_ops;
  struct hipFileOpCounter buf_register_ops;
  struct hipFileOpCounter buf_deregister_ops;
  uint64_t read_bytes;
  uint64_t write_bytes;
  uint64_t read_bw_bytes_per_sec;
  uint64_t write_bw_bytes_per_sec;
  uint64_t read_lat_avg_us;
  uint64_t write_lat_avg_us;
  uint64_t read_ops_per_sec;
  uint64_t write_ops_per_sec;
  uint64_t read_lat_sum_us;
  uint64_t write_lat_sum_us;
  struct hipFileOpCounter batch_submit_ops;
  struct hipFileOpCounter batch_complete_ops;
  struct hipFileOpCounter batch_setup_ops;
  struct hipFileOpCounter batch_cancel_ops;
  struct hipFileOpCounter batch_destroy_ops;
  struct hipFileOpCounter batch_enqueued_ops;
  struct hipFileOpCounter batch_posix_enqueued_ops;
  struct hipFileOpCounter batch_processed_ops;
  struct hipFileOpCounter batch_posix_processed_ops;
  struct hipFileOpCounter batch_nvfs_submit_ops;
  struct hipFileOpCounter batch_p2p_submit_ops;
  struct hipFileOpCounter batch_aio_submit_ops;
  struct hipFileOpCounter batch_iouring_submit_ops;
  struct hipFileOpCounter batch_mixed_io_submit_ops;
  struct hipFileOpCounter batch_total_submit_ops;
  uint64_t batch_read_bytes;
  uint64_t batch_write_bytes;
  uint64_t batch_read_bw_bytes;
  uint64_t batch_write_bw_bytes;
  uint64_t batch_submit_lat_avg_us;
  uint64_t batch_completion_lat_avg_us;
  uint64_t batch_submit_ops_per_sec;
  uint64_t batch_complete_ops_per_sec;
  uint64_t batch_submit_lat_sum_us;
  uint64_t batch_completion_lat_sum_us;
  uint64_t last_batch_read_bytes;
  uint64_t last_batch_write_bytes;
} hipFileStatsLevel1_t;

// The same, and how many transfers have had each size. Entry `i` counts those under `4 << i` KiB
// that no earlier entry counts.
typedef struct hipFileStatsLevel2 {
  struct hipFileStatsLevel1 basic;
  uint64_t read_size_kb_hist[32];
  uint64_t write_size_kb_hist[32];
} hipFileStatsLevel2_t;

// The figures of one GPU's memory. `nvfs` is the direct path, and `posix` the one through host memory.
typedef struct hipFilePerGpuStats {
  char uuid[HIPFILE_GPU_UUID_LEN];
  uint64_t read_bytes;
  uint64_t read_bw_bytes_per_sec;
  uint64_t read_utilization;
  uint64_t read_duration_us;
  uint64_t n_total_reads;
  uint64_t n_p2p_reads;
  uint64_t n_nvfs_reads;
  uint64_t n_posix_reads;
  uint64_t n_unaligned_reads;
  uint64_t n_dr_reads;
  uint64_t n_sparse_regions;
  uint64_t n_inline_regions;
  uint64_t n_reads_err;
  uint64_t write_bytes;
  uint64_t write_bw_bytes_per_sec;
  uint64_t write_utilization;
  uint64_t write_duration_us;
  uint64_t n_total_writes;
  uint64_t n_p2p_writes;
  uint64_t n_nvfs_writes;
  uint64_t n_posix_writes;
  uint64_t n_unaligned_writes;
  uint64_t n_dr_writes;
  uint64_t n_writes_err;
  uint64_t n_mmap;
  uint64_t n_mmap_ok;
  uint64_t n_mmap_err;
  uint64_t n_mmap_free;
  uint64_t reg_bytes;
} hipFilePerGpuStats_t;

// Every figure. Each GPU's are at its own index, and `num_gpus` counts those that have been used.
typedef struct hipFileStatsLevel3 {
  struct hipFileStatsLevel2 detailed;
  uint32_t num_gpus;
  struct hipFilePerGpuStats per_gpu_stats[HIPFILE_MAX_GPUS];
} hipFileStatsLevel3_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes a batch that holds up to `max_nr` unreported entries: at most 128, unless
// `hipFileParamPropertiesIOBatchsize` has been raised.
struct hipFileError hipFileBatchIOSetUp(hipFileBatchHandle_t *batch_idp, unsigned int max_nr);

// Starts all `nr` entries, or none. They are copied, and their buffers must outlive them.
// The reads are merged into one request and the writes into another, so entries end in groups.
struct hipFileError hipFileBatchIOSubmit(hipFileBatchHandle_t batch_idp,
                                           unsigned int nr,
                                           struct hipFileIOParams *iocbp,
                                           unsigned int _flags);

// Waits until `min_nr` entries have ended, or all that there are, or `timeout` has passed; null
// is no limit. Then reports up to `*nr` of them, once each, and sets `*nr` to their count.
struct hipFileError hipFileBatchIOGetStatus(hipFileBatchHandle_t batch_idp,
                                              unsigned int min_nr,
                                              unsigned int *nr,
                                              struct hipFileIOEvents *iocbp,
                                              struct timespec *timeout);

// Stops each entry at its next piece, and waits until none is running. A canceled entry may have
// moved some of its bytes.
struct hipFileError hipFileBatchIOCancel(hipFileBatchHandle_t batch_idp);

// Cancels a batch, and frees it.
void hipFileBatchIODestroy(hipFileBatchHandle_t batch_idp);

// Describes a code. The text is static, and never null.
const char *hipFileGetOpErrorString(hipFileOpError_t code);

// Adds one to the use count. This needs no GPU.
struct hipFileError hipFileDriverOpen(void);

// Takes one from the use count. At zero, all files and buffers are deregistered, and our own memory
// is released.
struct hipFileError hipFileDriverClose(void);

// Gives the use count.
int64_t hipFileUseCount(void);

// Registers a descriptor, with or without `O_DIRECT`. It is duplicated, and stays the caller's.
struct hipFileError hipFileHandleRegister(hipFileHandle_t *fh, struct hipFileDescr *descr);

// Deregisters a file. Transfers in flight go on to their end.
void hipFileHandleDeregister(hipFileHandle_t fh);

// Registers a buffer, and sets up what transfers of its size need. This is optional.
struct hipFileError hipFileBufRegister(const void *buffer_base, size_t length, int _flags);

// Deregisters a buffer.
struct hipFileError hipFileBufDeregister(const void *buffer_base);

// Gives the version of hipFile whose ABI this is. Each pointer may be null.
struct hipFileError hipFileGetVersion(unsigned int *major,
                                        unsigned int *minor,
                                        unsigned int *patch);

// Gives the settings in force.
struct hipFileError hipFileDriverGetProperties(struct hipFileDriverProps *props);

// Makes a blocking transfer of up to this size spin instead of sleeping, or stop doing so.
struct hipFileError hipFileDriverSetPollMode(bool poll, size_t threshold_kib);

// Sets the most that one direct call moves. A larger transfer is split.
struct hipFileError hipFileDriverSetMaxDirectIOSize(size_t kib);

// Sets the most pinned staging memory for each device: 8192 KiB or more.
struct hipFileError hipFileDriverSetMaxCacheSize(size_t kib);

// Sets the most memory that can be registered with `hipFileBufRegister`.
struct hipFileError hipFileDriverSetMaxPinnedMemSize(size_t kib);

// Reads a parameter.
struct hipFileError hipFileGetParameterSizeT(hipFileSizeTConfigParameter_t param, size_t *value);

// Reads a parameter.
struct hipFileError hipFileGetParameterBool(hipFileBoolConfigParameter_t param, bool *value);

// Reads a parameter into `len` bytes, which must hold it and its terminator.
struct hipFileError hipFileGetParameterString(hipFileStringConfigParameter_t param,
                                                char *out,
                                                int len);

// Sets a parameter, while the driver is closed.
struct hipFileError hipFileSetParameterSizeT(hipFileSizeTConfigParameter_t param, size_t value);

// Sets a parameter, while the driver is closed.
struct hipFileError hipFileSetParameterBool(hipFileBoolConfigParameter_t param, bool value);

// Sets a parameter, while the driver is closed. The library writes no log, whatever these say.
struct hipFileError hipFileSetParameterString(hipFileStringConfigParameter_t param,
                                                const char *value);

// Gives the counts, rates and latencies since the process began. The driver may be closed.
struct hipFileError hipFileGetStatsL1(struct hipFileStatsLevel1 *stats);

// Gives those, and the transfers' sizes.
struct hipFileError hipFileGetStatsL2(struct hipFileStatsLevel2 *stats);

// Gives those, and each GPU's figures.
struct hipFileError hipFileGetStatsL3(struct hipFileStatsLevel3 *stats);

// Reads in order on a stream. The four pointers must stay valid until then. The size may shrink
// meanwhile, but not grow. `*bytes_read_p` is 0 until it is set as `hipFileRead` would return.
// On the null stream and the per-thread one, the call waits for the stream and for the transfer.
struct hipFileError hipFileReadAsync(hipFileHandle_t fh,
                                       void *buffer_base,
                                       size_t *size_p,
                                       hoff_t *file_offset_p,
                                       hoff_t *buffer_offset_p,
                                       ssize_t *bytes_read_p,
                                       hipStream_t stream);

// Writes in order on a stream, as `hipFileReadAsync` reads.
struct hipFileError hipFileWriteAsync(hipFileHandle_t fh,
                                        void *buffer_base,
                                        size_t *size_p,
                                        hoff_t *file_offset_p,
                                        hoff_t *buffer_offset_p,
                                        ssize_t *bytes_written_p,
                                        hipStream_t stream);

// Says which arguments of a stream's transfers are fixed when the call is made. With all three
// fixed, transfers are fastest, and can go direct.
struct hipFileError hipFileStreamRegister(hipStream_t stream, unsigned int flags);

// Deregisters a stream. Its transfers go on to their end. The null stream and the per-thread one can
// always be registered and deregistered.
struct hipFileError hipFileStreamDeregister(hipStream_t stream);

// Reads into device or host memory. Returns the bytes read, which are fewer only at the end of
// the file; or -1 with `errno` set; or a negated `hipFileOpError_t`.
ssize_t hipFileRead(hipFileHandle_t fh,
                    void *buffer_base,
                    size_t size,
                    hoff_t file_offset,
                    hoff_t buffer_offset);

// Writes from device or host memory. Returns `size`, or an error as `hipFileRead` does.
ssize_t hipFileWrite(hipFileHandle_t fh,
                     const void *buffer_base,
                     size_t size,
                     hoff_t file_offset,
                     hoff_t buffer_offset);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* HIPFILE_H */
