#include "host/engines.h"

const gl_backend gl_host_backend = {gl_host_pointwise, gl_host_rowwise, gl_host_normalize,
                                    gl_host_rank, NULL};
