/* A build without cuDNN or its front end. Every attention call takes the plain kernels. */
#include "kernels/cuda/context.h"

namespace moonshard {

std::string open_cudnn(Context & /* context */) { return "plain attention (built without " MS_MISSING_LIBRARY ")"; }
void close_cudnn(Context & /* context */) {}
bool cudnn_attention(Context & /* context */, const ms_attention_args & /* args */) { return false; }
bool cudnn_attention_backward(Context & /* context */, const ms_attention_args & /* args */) { return false; }

} // namespace moonshard
