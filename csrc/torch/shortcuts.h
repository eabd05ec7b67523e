#pragma once

#include <pybind11/pybind11.h>

namespace gpuloss {

// Adds try_shortcut and make_shortcut to the module.
void define_shortcuts(pybind11::module_ &module);

}  // namespace gpuloss
