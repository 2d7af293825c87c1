// The driver's streams, copies and graphs.
#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <utility>

#include "driver.h"

using namespace stand_in;

struct CUgraphNode_st {
  Work work;
};

struct CUgraph_st {
  struct Edge {
    CUgraphNode from, to;
    CUgraphEdgeData data;
  };
  std::deque<CUgraphNode_st> nodes;
  std::vector<Edge> edges;

  auto Find(CUgraphNode from, CUgraphNode to) {
    auto joins = [&](const Edge& edge) { return edge.from == from && edge.to == to; };
    return std::find_if(edges.begin(), edges.end(), joins);
  }
};

struct CUgraphExec_st {
  std::vector<std::pair<Work, bool>> steps;  // and whether each may start early
};

struct CUstream_st {
  bool blocking;  // it waits for the default stream, and that for it
  CUgraph capture;
  bool relaxed, spoiled;
};

namespace {

auto& capturing = *new std::set<CUstream>;
auto& late_copies = *new std::vector<Work>;

CUresult Spoil(CUstream stream, CUresult error, const char* what) {
  stream->spoiled = true;
  return Refuse(error, "%s during a capture", what);
}

CUresult CheckDefaultStream() {
  for (CUstream stream : capturing) {
    if (!stream->blocking) continue;
    return Spoil(stream, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the default stream is used");
  }
  return CUDA_SUCCESS;
}

bool IsCapturing(CUstream stream) { return stream && stream->capture; }

// `in_card` are those of the two ends that must lie in a card's memory.
CUresult Copy(void* to, const void* from, Size bytes, std::vector<const void*> in_card,
              CUstream stream, bool late = false) {
  if (!bytes) return CUDA_SUCCESS;
  std::vector<std::shared_ptr<Allocation>> memory;
  for (const void* end : in_card) {
    auto held = memory.emplace_back(Holder(end));
    if (!held || static_cast<const char*>(end) + bytes > held->start + held->bytes) {
      return Refuse(CUDA_ERROR_INVALID_VALUE, "a copy of %zu bytes is out of bounds", bytes);
    }
  }
  Work work{false, [=](bool) {
              auto freed = [](const auto& held) { return held->freed; };
              if (std::none_of(memory.begin(), memory.end(), freed))
                return void(memmove(to, from, bytes));
              current->fault = Refuse(CUDA_ERROR_ILLEGAL_ADDRESS, "a copy uses freed memory");
            }};
  if (!late || IsCapturing(stream)) return Submit(stream, work);
  if (!stream) TRY(CheckDefaultStream());
  return late_copies.push_back(work), CUDA_SUCCESS;
}

void* Pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

void stand_in::FinishCopies() {
  for (const Work& copy : late_copies) copy.run(false);
  late_copies.clear();
}

CUresult stand_in::CheckOutsideCapture() {
  for (CUstream stream : capturing) {
    if (stream->relaxed) continue;
    return Spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "memory is allocated or freed");
  }
  return CUDA_SUCCESS;
}

// As on a card, a fault in the work is an error of the calls that follow.
CUresult stand_in::Submit(CUstream stream, Work work) {
  if (!stream) TRY(CheckDefaultStream());
  if (!IsCapturing(stream)) return FinishCopies(), work.run(false), CUDA_SUCCESS;
  if (stream->spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  auto& [nodes, edges] = *stream->capture;
  nodes.push_back({work});
  if (nodes.size() > 1) edges.push_back({&nodes.end()[-2], &nodes.back()});
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER();
  return *stream = new CUstream_st{flags != CU_STREAM_NON_BLOCKING}, CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  std::lock_guard held(driver_lock);
  capturing.erase(stream);
  return delete stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER();
  if (IsCapturing(stream)) {
    return Spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is awaited");
  }
  ++stand_in_counters.waits;
  return Submit(stream, {false, [](bool) {}});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER();
  ++stand_in_counters.uploads;
  return Copy(Pointer(to), from, bytes, {Pointer(to)}, stream, getenv("CUDA_STAND_IN_LATE_COPIES"));
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER();
  ++stand_in_counters.downloads;
  return Copy(to, Pointer(from), bytes, {Pointer(from)}, stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER();
  return Copy(Pointer(to), Pointer(from), bytes, {Pointer(to), Pointer(from)}, stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER();
  if (!stream)
    return Refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a capture of the default stream");
  if (stream->capture) return Refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is being captured");
  *stream = {stream->blocking, new CUgraph_st, mode == CU_STREAM_CAPTURE_MODE_RELAXED};
  return capturing.insert(stream), CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  std::lock_guard held(driver_lock);
  if (!capturing.erase(stream)) return Refuse(CUDA_ERROR_ILLEGAL_STATE, "there is no capture");
  *graph = std::exchange(stream->capture, nullptr);
  if (!stream->spoiled) return CUDA_SUCCESS;
  return delete std::exchange(*graph, nullptr), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphGetEdges(CUgraph graph, CUgraphNode* from, CUgraphNode* to, CUgraphEdgeData* data,
                         size_t* count) {
  *count = from ? std::min(*count, graph->edges.size()) : graph->edges.size();
  for (Size i = 0; from && i < *count; ++i) {
    const auto& edge = graph->edges[i];
    if (edge.data.type && !data) return Refuse(CUDA_ERROR_LOSSY_QUERY, "an edge has data");
    from[i] = edge.from, to[i] = edge.to;
    if (data) data[i] = edge.data;
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphRemoveDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* data, size_t count) {
  for (Size i = 0; i < count; ++i) {
    auto edge = graph->Find(from[i], to[i]);
    CUgraphEdgeData given = data ? data[i] : CUgraphEdgeData{};
    if (edge == graph->edges.end() || memcmp(&edge->data, &given, sizeof given)) {
      return Refuse(CUDA_ERROR_INVALID_VALUE, "there is no such edge");
    }
    graph->edges.erase(edge);
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* data, size_t count) {
  ENTER();
  constexpr CUgraphEdgeData kPlain{}, kProgrammatic{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0,
                                                    CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  for (Size i = 0; i < count; ++i) {
    CUgraphEdgeData given = data ? data[i] : kPlain;
    if (graph->Find(from[i], to[i]) != graph->edges.end()) {
      return Refuse(CUDA_ERROR_INVALID_VALUE, "the edge is there already");
    }
    if (memcmp(&given, &kPlain, sizeof given)) {
      bool joins_kernels = from[i]->work.is_kernel && to[i]->work.is_kernel;
      if (memcmp(&given, &kProgrammatic, sizeof given) || !joins_kernels || current->arch < 90) {
        return Refuse(CUDA_ERROR_INVALID_VALUE,
                      "only a programmatic edge between kernels, from "
                      "sm_90 on, may have data");
      }
    }
    graph->edges.push_back({from[i], to[i], given});
  }
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  ENTER();
  CUgraphExec_st chain;
  CUgraphNode last = nullptr;
  for (CUgraphNode_st& node : graph->nodes) {
    auto edge = graph->Find(last, &node);
    if (last && edge == graph->edges.end()) {
      return Refuse(CUDA_ERROR_NOT_SUPPORTED, "a node does not wait for the one before it");
    }
    chain.steps.emplace_back(node.work, last && edge->data.type);
    last = &node;
  }
  return *made = new CUgraphExec_st(std::move(chain)), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  ENTER();
  if (IsCapturing(stream)) {
    return Spoil(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a graph is launched");
  }
  auto replay = [graph](bool) {
    ++stand_in_counters.graph_launches;
    for (const auto& [work, early] : graph->steps) {
      if (!current->fault) work.run(early);
    }
  };
  return Submit(stream, {false, replay});
}

CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return delete graph, CUDA_SUCCESS; }
