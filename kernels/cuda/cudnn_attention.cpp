/* Attention in bf16 through cuDNN. Its statistics are our log_sums, so either direction can also take the plain
 * kernels. Which one runs depends on shapes and alignment, never on timing or free memory. */
#include "kernels/cuda/context.h"
#include "kernels/shared/number.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <cudnn_frontend.h>
#include <map>
#include <utility>

namespace moonshard {
namespace {

namespace frontend = cudnn_frontend;
using Graph = frontend::graph::Graph;
using Tensor = std::shared_ptr<frontend::graph::Tensor_attributes>;
using Addresses = std::unordered_map<int64_t, void *>;
using GraphKey = std::array<int64_t, 16>;

/* The deterministic backward pass keeps a bf16 length x length matrix for every head. A call is cut into pieces that
 * need at most the first size. The smallest piece is one key head of one sample, and may need up to the second. */
constexpr int64_t USUAL_WORKSPACE_BYTES = int64_t{1} << 30;
constexpr int64_t MOST_WORKSPACE_BYTES = int64_t{8} << 30;
/* Lengths that keep changing would otherwise pile up compiled kernels. */
constexpr size_t MOST_GRAPHS = 1024;

enum Port : int64_t { Q = 1, K, V, OUT, LOG_SUMS, Q_GRADIENT, K_GRADIENT, V_GRADIENT, OUT_GRADIENT };

} // namespace

struct CudnnAttention {
    cudnnHandle_t handle = nullptr;
    std::map<GraphKey, std::unique_ptr<Graph>> graphs; /* NULL for a case that cuDNN refused */
    bool said_refusal = false;
};

namespace {

bool is_aligned(const void *data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

bool are_aligned(std::initializer_list<ms_matrix> matrices) {
    return std::all_of(matrices.begin(), matrices.end(),
                       [](const ms_matrix &matrix) { return is_aligned(matrix.data) && matrix.stride % 8 == 0; });
}

/* cuDNN's dropout draws other numbers than ours. */
bool suits_cudnn(const Context &context, const ms_attention_args &args) {
    return context.cudnn && args.q.dtype == MS_BF16 && args.dropout == 0.0F && args.length > 1 &&
           args.head_size % 8 == 0 && are_aligned({args.q, args.k, args.v, args.out});
}

void lay_out(const Tensor &tensor, Port port, const ms_attention_args &args, const ms_matrix &matrix, int64_t heads) {
    tensor->set_uid(port)
        .set_dim({args.batch, heads, args.length, args.head_size})
        .set_stride({args.length * matrix.stride, args.head_size, matrix.stride, 1});
}

void lay_out_log_sums(const Tensor &tensor, const ms_attention_args &args) {
    tensor->set_uid(LOG_SUMS)
        .set_data_type(frontend::DataType_t::FLOAT)
        .set_dim({args.batch, args.heads, args.length, 1})
        .set_stride({args.heads * args.length, args.length, 1, 1});
}

Tensor add_input(Graph &graph, Port port, const ms_attention_args &args, const ms_matrix &matrix, int64_t heads) {
    Tensor tensor = graph.tensor(frontend::graph::Tensor_attributes());
    lay_out(tensor, port, args, matrix, heads);
    return tensor;
}

void add_forward(Graph &graph, const ms_attention_args &args, const Tensor &q, const Tensor &k, const Tensor &v) {
    frontend::graph::SDPA_attributes options;
    options.set_name("attention").set_generate_stats(true).set_attn_scale(args.scale).set_causal_mask(args.causal);
    auto [out, log_sums] = graph.sdpa(q, k, v, options);
    lay_out(out, OUT, args, args.out, args.heads);
    lay_out_log_sums(log_sums, args);
    for (const Tensor &result : {out, log_sums}) result->set_output(true);
}

void add_backward(Graph &graph, const ms_attention_args &args, const Tensor &q, const Tensor &k, const Tensor &v) {
    Tensor out = add_input(graph, OUT, args, args.out, args.heads);
    Tensor out_gradient = add_input(graph, OUT_GRADIENT, args, args.out_gradient, args.heads);
    Tensor log_sums = graph.tensor(frontend::graph::Tensor_attributes());
    lay_out_log_sums(log_sums, args);
    frontend::graph::SDPA_backward_attributes options;
    options.set_name("attention_backward").set_attn_scale(args.scale).set_causal_mask(args.causal);
    options.set_deterministic_algorithm(true);
    auto [q_gradient, k_gradient, v_gradient] = graph.sdpa_backward(q, k, v, out, out_gradient, log_sums, options);
    lay_out(q_gradient, Q_GRADIENT, args, args.q_gradient, args.heads);
    lay_out(k_gradient, K_GRADIENT, args, args.k_gradient, args.kv_heads);
    lay_out(v_gradient, V_GRADIENT, args, args.v_gradient, args.kv_heads);
    for (const Tensor &result : {q_gradient, k_gradient, v_gradient}) result->set_output(true);
}

/* The plain kernels use no tensor cores, so the first refusal is worth a line. cuDNN's reason can run to pages. */
void say_refusal(CudnnAttention &cudnn, const ms_attention_args &args, const std::string &reason) {
    if (std::exchange(cudnn.said_refusal, true)) return;
    fprintf(stderr,
            "moonshard: using the slower plain attention, as cuDNN does not take length %" PRId64
            " with head size %" PRId64 ": %s\n",
            args.length, args.head_size, reason.substr(0, reason.find('\n')).c_str());
}

std::unique_ptr<Graph> build_graph(CudnnAttention &cudnn, const ms_attention_args &args, bool backward) {
    auto graph = std::make_unique<Graph>();
    graph->set_io_data_type(frontend::DataType_t::BFLOAT16)
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
    Tensor q = add_input(*graph, Q, args, args.q, args.heads);
    Tensor k = add_input(*graph, K, args, args.k, args.kv_heads);
    Tensor v = add_input(*graph, V, args, args.v, args.kv_heads);
    (backward ? add_backward : add_forward)(*graph, args, q, k, v);
    frontend::error_t status = graph->build(cudnn.handle, {frontend::HeurMode_t::A});
    if (status.is_good()) return graph;
    say_refusal(cudnn, args, status.get_message());
    return nullptr;
}

const Graph *find_graph(Context &context, const ms_attention_args &args, bool backward) {
    CudnnAttention &cudnn = *context.cudnn;
    auto gradient_stride = [&](const ms_matrix &gradient) { return backward ? gradient.stride : 0; };
    GraphKey key{backward,
                 args.batch,
                 args.length,
                 args.heads,
                 args.kv_heads,
                 args.head_size,
                 args.causal,
                 ms_float_bits(args.scale),
                 args.q.stride,
                 args.k.stride,
                 args.v.stride,
                 args.out.stride,
                 gradient_stride(args.q_gradient),
                 gradient_stride(args.k_gradient),
                 gradient_stride(args.v_gradient),
                 gradient_stride(args.out_gradient)};
    if (cudnn.graphs.size() >= MOST_GRAPHS && cudnn.graphs.count(key) == 0 && wait_until_idle(context, INFINITY))
        cudnn.graphs.clear();
    auto [entry, is_new] = cudnn.graphs.try_emplace(key);
    if (is_new) entry->second = build_graph(cudnn, args, backward);
    return entry->second.get();
}

void execute(Context &context, const Graph &graph, Addresses addresses, void *workspace) {
    if (context.failed) return;
    frontend::error_t status = graph.execute(context.cudnn->handle, addresses, workspace);
    if (status.is_bad())
        fail(context, "cuDNN failed on GPU %d in %s: %s", context.gpu, context.kernel_name,
             status.get_message().c_str());
}

/* At least 1. Pieces divide the whole so that they all share a graph. */
int64_t largest_divisor(int64_t whole, int64_t limit) {
    int64_t divisor = greater(1, lesser(whole, limit));
    while (whole % divisor != 0) divisor--;
    return divisor;
}

/* A piece is whole samples, or some heads of one sample, so its log_sums are contiguous. They may be unaligned, and are
 * copied to the start of the scratch. */
void run_piece(Context &context, const Graph &graph, const ms_attention_args &args, const ms_attention_args &piece,
               int64_t sample, int64_t kv_head) {
    int64_t head = kv_head * (args.heads / args.kv_heads);
    auto at = [&](const ms_matrix &matrix, int64_t first_head) -> void * {
        return static_cast<uint16_t *>(matrix.data) + sample * args.length * matrix.stride +
               first_head * args.head_size;
    };
    int64_t log_sums_bytes = piece.batch * piece.heads * args.length * int64_t{sizeof(float)};
    int64_t workspace_start = divide_up(log_sums_bytes, 256) * 256;
    auto *memory = static_cast<char *>(scratch(context, workspace_start + graph.get_workspace_size()));
    if (!memory) return;
    context.copy(&context, MS_COMPUTE, memory, args.log_sums + (sample * args.heads + head) * args.length,
                 log_sums_bytes);
    execute(context, graph,
            {{Q, at(args.q, head)},
             {K, at(args.k, kv_head)},
             {V, at(args.v, kv_head)},
             {OUT, at(args.out, head)},
             {LOG_SUMS, memory},
             {Q_GRADIENT, at(args.q_gradient, head)},
             {K_GRADIENT, at(args.k_gradient, kv_head)},
             {V_GRADIENT, at(args.v_gradient, kv_head)},
             {OUT_GRADIENT, at(args.out_gradient, head)}},
            memory + workspace_start);
}

} // namespace

bool cudnn_attention(Context &context, const ms_attention_args &args) {
    if (!suits_cudnn(context, args) || !is_aligned(args.log_sums)) return false;
    const Graph *graph = find_graph(context, args, false);
    if (!graph) return false;
    execute(context, *graph,
            {{Q, args.q.data}, {K, args.k.data}, {V, args.v.data}, {OUT, args.out.data}, {LOG_SUMS, args.log_sums}},
            scratch(context, graph->get_workspace_size()));
    return true;
}

bool cudnn_attention_backward(Context &context, const ms_attention_args &args) {
    if (!suits_cudnn(context, args) || args.out_gradient.stride != args.out.stride ||
        !are_aligned({args.q_gradient, args.k_gradient, args.v_gradient, args.out_gradient}))
        return false;
    int64_t group = args.heads / args.kv_heads;
    int64_t padded_length = divide_up(args.length, 128) * 128;
    int64_t kv_head_bytes = group * padded_length * padded_length * 2;
    if (kv_head_bytes > MOST_WORKSPACE_BYTES) {
        say_refusal(*context.cudnn, args, "its deterministic backward pass would need too much memory");
        return false;
    }
    ms_attention_args piece = args;
    piece.kv_heads = largest_divisor(args.kv_heads, USUAL_WORKSPACE_BYTES / kv_head_bytes);
    piece.heads = piece.kv_heads * group;
    piece.batch = largest_divisor(args.batch, USUAL_WORKSPACE_BYTES / (kv_head_bytes * args.kv_heads));
    const Graph *graph = find_graph(context, piece, true);
    if (!graph) return false;
    for (int64_t sample = 0; sample < args.batch; sample += piece.batch)
        for (int64_t kv_head = 0; kv_head < args.kv_heads; kv_head += piece.kv_heads)
            run_piece(context, *graph, args, piece, sample, kv_head);
    return true;
}

std::string open_cudnn(Context &context) {
    context.cudnn = new CudnnAttention();
    cudnnStatus_t status = cudnnCreate(&context.cudnn->handle);
    if (status == CUDNN_STATUS_SUCCESS) status = cudnnSetStream(context.cudnn->handle, context.compute());
    if (status != CUDNN_STATUS_SUCCESS) {
        close_cudnn(context);
        return std::string("plain attention (cuDNN did not start: ") + cudnnGetErrorString(status) + ")";
    }
    size_t version = cudnnGetVersion();
    return "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + " attention";
}

void close_cudnn(Context &context) {
    if (!context.cudnn) return;
    context.cudnn->graphs.clear();
    if (context.cudnn->handle) cudnnDestroy(context.cudnn->handle);
    delete context.cudnn;
    context.cudnn = nullptr;
}

} // namespace moonshard
