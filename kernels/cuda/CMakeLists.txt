set(MOONSHARD_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO (if the toolkit is found), ON or OFF")
set_property(CACHE MOONSHARD_CUDA PROPERTY STRINGS AUTO ON OFF)
