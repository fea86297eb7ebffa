/* A build without NCCL. The table's link entries stay NULL, so ranks exchange through MPI. */
#include "kernels/cuda/context.h"

namespace moonshard {

std::string open_links(Context & /* context */) { return "transfers through MPI (built without NCCL)"; }
void check_links(Context & /* context */) {}
bool close_links(Context & /* context */) { return true; }

} // namespace moonshard
