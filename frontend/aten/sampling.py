"""Reading images at coordinates that tensors give. ATen numbers the modes as the IR does."""

from tcc.frontend.aten.table import aten
from tcc.relay_ir.ops import sampling as ops

aten("grid_sampler_2d", "grid_sampler_3d")(ops.grid_sample)
aten("grid_sampler_2d_backward", "grid_sampler_3d_backward")(ops.grid_sample_backward)
aten("torchvision::roi_align")(ops.roi_align)
