// A stand-in for libnccl and the CUDA driver, on host memory, and what a test can do to it.
//
// It behaves as they are documented to. Calls are queued on streams and run later. The first call
// to a peer blocks the host. A kernel whose peer is missing runs until its communicator is aborted.
// Nothing checks that ranks agree. A breach of their rules ends the process, with a message.
#pragma once

#include "nccl/api.h"

extern "C" {

// From now on `function` returns `result`, or for kHang never returns. Four more names are known:
// "version"; "async", what ncclCommGetAsyncError reports; "link", the asynchronous error with which
// kernels stop until they are aborted; and "lost peer", what a closed connection
// does. That is a remote error by default, as on a network; over NVLink it goes unnoticed.
void host_inject(const char* function, int result);
inline constexpr int kHang = -1;

int host_calls(const char* function);

// A kernel's first launch: holds the context's lock until the GPU is idle. Meanwhile every launch
// and every call on an event or a stream blocks.
void host_load_kernel();

// One stream at a time is captured, into the one graph.
void host_begin_capture(tpcomm::nccl::Stream stream);
void host_end_capture();
void host_replay(tpcomm::nccl::Stream stream);
void host_destroy_graph();
}
