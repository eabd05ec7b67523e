/* Instantiates the steps. By its name it ends this folder's unit, after their definitions. */
#include "cuda/lattice/lattice.cuh"

template struct LatticeSteps<float>;
template struct LatticeSteps<double>;
